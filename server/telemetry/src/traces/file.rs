//! The exporter that appends spans to a file.

use std::{
    fs::File,
    io::{self, Write},
};

use despina_tensor::{Error, Result};
use opentelemetry_proto::{
    tonic::collector::trace::v1::ExportTraceServiceRequest,
    transform::{
        common::tonic::ResourceAttributesWithSchema,
        trace::tonic::group_spans_by_resource_and_scope,
    },
};
use opentelemetry_sdk::{
    Resource,
    error::{OTelSdkError, OTelSdkResult},
    trace::{SpanData, SpanExporter},
};

/// Writes OpenTelemetry's format for files, in which each line is an OTLP export request in JSON.
#[derive(Debug)]
pub struct FileExporter {
    file: File,
    resource: ResourceAttributesWithSchema,
}

impl FileExporter {
    pub fn open(path: &str) -> Result<Self> {
        let file = File::options().create(true).append(true).open(path);
        let file = file.map_err(|error| Error::invalid(format!("{path}: {error}")))?;
        Ok(Self { file, resource: ResourceAttributesWithSchema::default() })
    }

    fn append(&self, batch: Vec<SpanData>) -> io::Result<()> {
        let resource_spans = group_spans_by_resource_and_scope(batch, &self.resource);
        let mut line = serde_json::to_vec(&ExportTraceServiceRequest { resource_spans })?;
        line.push(b'\n');
        (&self.file).write_all(&line)
    }
}

impl SpanExporter for FileExporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.append(batch).map_err(|error| OTelSdkError::InternalFailure(error.to_string()))
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.resource = resource.into();
    }
}
