FROM docker.io/library/python:3.11-slim

COPY requirements/operator.txt /tmp/requirements.txt
RUN pip install --no-cache-dir --root-user-action=ignore --require-hashes -r /tmp/requirements.txt

COPY operator/elasticjob /app/elasticjob
RUN python -m compileall -q /app

ENV PYTHONPATH=/app PYTHONUNBUFFERED=1
USER 65532:65532
ENTRYPOINT ["python", "-m", "elasticjob.controller"]
