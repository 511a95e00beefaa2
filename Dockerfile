ARG PYTHON=docker.io/library/python:3.11-slim
ARG BUILDER=$PYTHON

# Nothing runs in the target's image, so any machine can build for any architecture without an emulator.
FROM --platform=$BUILDPLATFORM $BUILDER AS dependencies
ARG TARGETARCH
COPY requirements/operator.txt /tmp/requirements.txt
RUN machine=$(echo "${TARGETARCH:-$(uname -m)}" | sed 's/amd64/x86_64/; s/arm64/aarch64/') \
 && pip install --no-cache-dir --root-user-action=ignore --require-hashes --no-deps --target /dependencies \
    $(printf -- "--platform manylinux%s_$machine " 2014 _2_28 _2_34) -r /tmp/requirements.txt

FROM --platform=$BUILDPLATFORM $BUILDER AS code
COPY operator/elasticjob /app/elasticjob
RUN python -m compileall -q /app

FROM $PYTHON
COPY --from=dependencies /dependencies /dependencies
COPY --from=code /app /app
ENV PYTHONPATH=/app:/dependencies PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["python", "-m", "elasticjob.controller"]
