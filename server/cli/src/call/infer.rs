//! `despina infer`: sends one request to a model, and prints a line of JSON for each response.

use std::{
    fs,
    path::{Path, PathBuf},
};

use clap::Args;
use despina_client::{Client, ModelMetadata, Request, Response, Tensor};
use despina_tensor::{Error, Quoted, Result, Shape};
use serde_json::{Value, json};

use super::{client_error, connection::ConnectionFlags, inputs, npy};
use crate::print_line;

#[derive(Args)]
pub struct InferFlags {
    model: String,

    /// NAME=FILE.npy or NAME=JSON for one input; or a JSON file, or - for standard input, that
    /// holds a v2 request or an object from names to values
    #[arg(value_name = "INPUT", required = true)]
    inputs: Vec<String>,

    /// [default: the highest]
    #[arg(long, value_name = "N")]
    model_version: Option<u64>,

    /// An output to ask for; may be repeated [default: all]
    #[arg(long, value_name = "NAME")]
    output: Vec<String>,

    /// Write each output there as NAME.npy, and leave its data out of the JSON
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,

    /// A parameter, whose value is JSON or else text; may be repeated
    #[arg(long, value_name = "KEY=VALUE")]
    parameter: Vec<String>,

    #[command(flatten)]
    connection: ConnectionFlags,
}

pub fn run(flags: &InferFlags) -> Result<()> {
    flags.connection.with_client(async |client| {
        let metadata = client.model_metadata(&flags.model, flags.model_version).await;
        let request = build_request(flags, &metadata.map_err(client_error)?)?;
        let output_dir = flags.output_dir.as_deref();
        if is_decoupled(client, flags).await {
            return print_stream(client, request, output_dir).await;
        }
        let response = client.infer(request).await.map_err(client_error)?;
        print_response(response, output_dir, "").await
    })
}

fn build_request(flags: &InferFlags, metadata: &ModelMetadata) -> Result<Request> {
    let mut request = Request::new(&flags.model);
    if let Some(version) = flags.model_version {
        request = request.version(version);
    }
    for argument in &flags.inputs {
        request = inputs::add(request, argument, metadata)?;
    }
    for parameter in &flags.parameter {
        let (key, text) = parameter.split_once('=').ok_or_else(|| {
            Error::invalid(format!("--parameter takes KEY=VALUE, not {}", Quoted(parameter)))
        })?;
        let value = serde_json::from_str::<Value>(text).unwrap_or_else(|_| text.into());
        request = request.parameter(key, value);
    }
    for name in &flags.output {
        request = request.output(name);
    }
    Ok(request)
}

/// Returns whether the model may send any number of responses. A server that does not show its
/// configs is taken to send one.
async fn is_decoupled(client: &Client, flags: &InferFlags) -> bool {
    let Ok(config) = client.model_config(&flags.model, flags.model_version).await else {
        return false;
    };
    config.model_transaction_policy.is_some_and(|policy| policy.decoupled)
}

/// Prints the responses of a decoupled model. Its output files are numbered by response.
async fn print_stream(client: &Client, request: Request, output_dir: Option<&Path>) -> Result<()> {
    let mut responses = client.stream(request).await.map_err(client_error)?;
    let mut number = 0;
    while let Some(response) = responses.next().await.map_err(client_error)? {
        // A final response with no outputs only marks the end.
        if response.is_final && response.names().next().is_none() {
            break;
        }
        print_response(response, output_dir, &format!(".{number}")).await?;
        number += 1;
    }
    Ok(())
}

/// Prints a response in the v2 protocol's JSON. With `output_dir`, each output is saved there as
/// `NAME{file_suffix}.npy`, and the JSON names that file in place of the data.
async fn print_response(
    mut response: Response,
    output_dir: Option<&Path>,
    file_suffix: &str,
) -> Result<()> {
    let names: Vec<String> = response.names().map(str::to_owned).collect();
    let mut outputs = Vec::new();
    for name in names {
        let tensor = response.take(&name).await.map_err(client_error)?;
        let content = match output_dir {
            Some(folder) => {
                // The server chose the name, which must not lead out of the folder.
                let file_name = format!("{}{file_suffix}.npy", name.replace('/', "_"));
                save_as_file_member(&folder.join(file_name), &tensor)
            }
            None => data_member(&tensor),
        };
        let content =
            content.map_err(|error| error.context(format_args!("output {}", Quoted(&name))))?;
        let header =
            json!({"name": name, "datatype": tensor.data_type().name(), "shape": tensor.shape()});
        outputs.push(with_member(&header, &content));
    }
    let mut header =
        json!({"model_name": response.model_name, "model_version": response.model_version});
    if !response.id.is_empty() {
        header["id"] = response.id.into();
    }
    if !response.parameters.is_empty() {
        header["parameters"] = json!(response.parameters);
    }
    print_line(with_member(&header, &format!(r#""outputs":[{}]"#, outputs.join(","))));
    Ok(())
}

/// Returns the text `"data":[…]` for a tensor.
fn data_member(tensor: &Tensor) -> Result<String> {
    let shape = Shape::new(tensor.shape().iter().copied())?;
    let bytes = tensor.to_bytes().map_err(client_error)?;
    let tensor = despina_tensor::Tensor::new(tensor.data_type(), shape, bytes)?;
    let json = despina_v2::tensor_to_json(&tensor)
        .map_err(|_| Error::invalid("it holds bytes that are not UTF-8; pass --output-dir"))?;
    Ok(format!(r#""data":{}"#, String::from_utf8_lossy(&json)))
}

/// Saves a tensor, and returns the text `"file":"…"` for it.
fn save_as_file_member(file: &Path, tensor: &Tensor) -> Result<String> {
    let content = npy::write(tensor)?;
    let cannot_write = |error| Error::invalid(format!("cannot write {}: {error}", file.display()));
    if let Some(folder) = file.parent() {
        fs::create_dir_all(folder).map_err(cannot_write)?;
    }
    fs::write(file, content).map_err(cannot_write)?;
    Ok(format!(r#""file":{}"#, json!(file.to_string_lossy())))
}

/// Returns a JSON object's text with one more member. The member is text, since a tensor's data may
/// hold `NaN`, which a `Value` cannot.
fn with_member(object: &Value, member: &str) -> String {
    let text = object.to_string();
    let without_brace = text.strip_suffix('}').unwrap_or_default();
    format!("{without_brace},{member}}}")
}
