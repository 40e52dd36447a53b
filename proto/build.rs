//! Compiles the .proto files with protox, so that a build needs no `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

/// The messages that the HTTP routes also send as JSON, and the messages nested inside them.
const ALSO_JSON: [&str; 11] = [
    "ServerMetadataResponse",
    "ModelMetadataResponse",
    "ModelStatisticsResponse",
    "ModelStatistics",
    "InferStatistics",
    "InferBatchStatistics",
    "InferResponseStatistics",
    "StatisticDuration",
    "MemoryUsage",
    "SystemSharedMemoryStatusResponse",
    "CudaSharedMemoryStatusResponse",
];

fn main() -> Result<(), Box<dyn Error>> {
    let files = ["grpc_service.proto", "model_config.proto", "data_plane.proto"];
    for file in files {
        println!("cargo::rerun-if-changed={file}");
    }
    // cluster.proto is compiled apart, since it is internal and gRPC reflection must not list it.
    println!("cargo::rerun-if-changed=cluster.proto");
    configure().compile_fds(protox::compile(["cluster.proto"], ["."])?)?;

    let mut descriptors = protox::compile(files, ["."])?;
    let mut builder = configure();
    for message in ALSO_JSON {
        builder =
            builder.type_attribute(format!(".inference.{message}"), "#[derive(serde::Serialize)]");
    }
    builder.compile_fds(descriptors.clone())?;

    // The server embeds the descriptors, and has no use for their comments and line numbers.
    for file in &mut descriptors.file {
        file.source_code_info = None;
    }
    let out = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out.join("descriptors.bin"), descriptors.encode_to_vec())?;
    Ok(())
}

/// Returns the generator's settings that all of the files share.
fn configure() -> tonic_prost_build::Builder {
    tonic_prost_build::configure()
        .build_transport(false)
        .codec_path("crate::codec::Codec")
        .bytes(".")
        .btree_map(".")
}
