# NEVER BUILT OR RUN. From the top of the checkout:  docker build -f configs/Dockerfile -t epd .
FROM python:3.11-slim
# GCC builds the CPU kernels on first use, and KubeRay's own probes call wget.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /app
COPY pyproject.toml README.md LICENSE ./
COPY epd epd
COPY configs configs
RUN pip install --no-cache-dir . "ray[default]"
EXPOSE 8000
CMD ["epd", "serve", "--host", "0.0.0.0"]
