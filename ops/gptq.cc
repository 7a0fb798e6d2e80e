#include "ops/gptq.h"

#include <algorithm>

#include "formats/status.h"

namespace quantd {

absl::StatusOr<Gptq::Prepared> Gptq::Prepare(const Calibration& calibration) {
  constexpr double kLeastRaised = 1e-4;
  constexpr double kMostDamping = 1;
  const int64_t k = calibration.hessian.dim(0);
  double trace = 0;
  for (int64_t i = 0; i < k; ++i) trace += calibration.hessian.FloatAt(i * k + i);
  if (trace == 0) {
    return Prepared{
        .note = "hessian is all zero, as when no calibration row reached a layer, so mse was used"};
  }
  const double mean_diagonal = trace / static_cast<double>(k);
  std::string note;
  for (double damping = calibration.damping;;) {
    ABSL_ASSIGN_OR_RETURN(const bool factored, Factor(calibration, 1 / mean_diagonal, damping));
    if (factored) return Prepared{.ready = true, .note = note};
    if (damping == kMostDamping) {
      return Prepared{
          .note = "hessian is not positive definite even with a damping of 1, so mse was used"};
    }
    damping = std::clamp(10 * damping, kLeastRaised, kMostDamping);
    note = absl::StrCat("hessian is not positive definite with a damping of ", calibration.damping,
                        ", so ", damping, " was used");
  }
}

}  // namespace quantd
