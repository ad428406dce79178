FROM python:3.14-slim-trixie AS base
ENV PIP_NO_CACHE_DIR=1
COPY constraints.txt /deploy/

FROM base AS server
RUN pip install --constraint /deploy/constraints.txt 'mlflow[auth]' 'psycopg[binary]' boto3 \
    && useradd --create-home mlflow && install -d -o mlflow /artifacts
COPY deploy/serve.sh /deploy/
USER mlflow

FROM base AS trainer
COPY pyproject.toml README.md LICENSE /digitlab/
COPY src /digitlab/src
RUN pip install --constraint /deploy/constraints.txt '/digitlab[postgres,ray]'
WORKDIR /workspace
ENTRYPOINT ["digitlab"]
