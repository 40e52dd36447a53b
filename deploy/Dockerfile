# Build the image from the repository's root:
#   docker build --file deploy/Dockerfile --tag despina .
FROM rust:1.94-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked

# ONNX Runtime brings NumPy, so Python models run too. Add the packages that yours need.
FROM python:3.12-slim-bookworm
RUN pip install --no-cache-dir onnxruntime==1.32.0 \
    && useradd --uid 1000 --create-home despina \
    && install --directory --owner despina /cache
COPY --from=build /source/target/release/despina /usr/local/bin/
USER 1000
ENV DESPINA_HOST=0.0.0.0 HF_HOME=/cache
EXPOSE 8000 8001 8002
ENTRYPOINT ["despina"]
CMD ["serve", "--model-repository=/models"]
