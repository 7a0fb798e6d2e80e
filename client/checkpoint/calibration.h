// quantctl's side of --calibrate. Python runs the model and says what each layer is to be rounded
// towards. This side has the daemon round it, and keeps the result.
//
// It first sends the plan: `tasks`, each a list of matrices; whether `hessians` are wanted, Python
// `corrects` the weights and it `scales_cache`; and the `tensors` of the model in floats, each with
// a `name`, and with a `dtype` and a `shape` if it must be asked for. Each message of Python's then
// has an `ask`:
//
//   ask     with                                      the answer
//   begin   `windows`, a digest of the tokens
//   expand  `tensor`                                  its elements
//   recall  `tasks`, by number                        `found`; if all are, their rounded matrices
//   round   `tasks`, `input_absmax`, `input_typical`,
//           and the `rows` of each matrix; then a
//           `hessian` if so said, and the matrices
//   fetch                                             the matrices of the oldest round, rounded
//   keep    `errors` of those
//   end     `tokens`, `kept_back`, `divergence` and
//           `cache_scales`, each as a CacheScale
//
// If the plan says that Python `measures`, it only expands, and ends with `sensitivities`.
// Rounds run side by side until they are fetched. One that is fetched but not kept was a trial,
// which may have fewer rows than its layers. A Hessian holds until the next one. It travels in
// float32, and a matrix as [rows, k] in the type of its source.

#pragma once

#include "absl/status/statusor.h"
#include "client/checkpoint/budget.h"
#include "client/checkpoint/channel.h"
#include "client/checkpoint/journal.h"
#include "client/checkpoint/work.h"

namespace quantd::checkpoint {

absl::StatusOr<Sensitivities> MeasureSensitivities(const Work& plan, const Channel& channel,
                                                   const client::Client& client);

// Afterwards `journal`, which is open, has each layer that the model runs.
absl::StatusOr<Calibrated> Calibrate(const Work& plan, const Channel& channel,
                                     const client::Client& client, Journal& journal);

}  // namespace quantd::checkpoint
