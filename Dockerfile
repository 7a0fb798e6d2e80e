# quantd and quantctl, with the kernels of every GPU architecture. docs/deploying.md shows its use.

# Any base with glibc 2.28 or later. Compiling also needs apt.
ARG BASE=debian:12-slim
# `source` compiles the checkout. `archive` takes what ./dev package left in dist/.
ARG PACKAGE=source

FROM ${BASE} AS source
RUN apt-get update \
 && apt-get install --yes --no-install-recommends ca-certificates python3-pip
WORKDIR /src
COPY . .
# Compute capabilities such as 80,90; or all, or none.
ARG ARCHS=all
RUN --mount=type=cache,id=quantd-environment,target=/src/.env,sharing=locked \
    --mount=type=cache,id=quantd-downloads-and-ccache,target=/root/.cache,sharing=locked \
    rm -rf dist && ./dev package --arch "$ARCHS" --no-wheels \
 && python3 -m tarfile --extract dist/*.tar.xz /package

FROM ${BASE} AS archive
ADD dist/quantd-*-linux-x86_64.tar.xz /package/

FROM ${PACKAGE} AS chosen
RUN set -- /package/*; [ $# = 1 ] || { echo "dist/ holds $# versions; keep one" >&2; exit 1; }; \
    cd "$1" && mkdir -p /opt/quantd/bin \
 && mv bin/quantd bin/quantctl /opt/quantd/bin && mv include lib licenses LICENSE proto /opt/quantd

FROM ${BASE}
LABEL org.opencontainers.image.title=quantd \
      org.opencontainers.image.description="Quantize, pack, dequantize and quantized GEMM over gRPC" \
      org.opencontainers.image.licenses=Apache-2.0
COPY --from=chosen /opt/quantd /opt/quantd
# A new volume that is mounted here takes this owner.
RUN install -d -o 65532 -g 65532 /var/lib/quantd
# The runtime supplies the driver. NVIDIA_VISIBLE_DEVICES stays unset, or a container that asked for
# no GPU would get them all. GKE mounts the driver in /usr/local/nvidia, and tells the loader nothing.
ENV PATH=/opt/quantd/bin:/usr/local/nvidia/bin:/usr/local/bin:/usr/bin:/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    QUANTD_LISTEN=0.0.0.0:50051 \
    QUANTD_METRICS_LISTEN=0.0.0.0:9464
USER 65532:65532
EXPOSE 50051 9464
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["quantd", "--probe"]
ENTRYPOINT ["quantd"]
