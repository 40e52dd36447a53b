//! `despina models` and `despina infer`: calls to any v2 server, through the client crate.

mod inputs;
mod json;
mod npy;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::Args;
use despina_client::{Client, Request, Response, Tensor};
use despina_core::config::read_text;
use despina_plane::Credentials;
use despina_tensor::{Error, Quoted, Result, Shape};
use serde_json::{Value, json};

use crate::{certificates::CertificateFlags, say};

#[derive(Args)]
pub struct Connection {
    /// The server's gRPC address, with https:// for TLS; or a cluster's nats:// or tls://
    #[arg(long, env = "DESPINA_GRPC_URL", default_value = "127.0.0.1:8001")]
    url: String,

    #[arg(long, value_name = "KEY", env = "DESPINA_API_KEY", hide_env_values = true)]
    api_key: Option<String>,

    #[command(flatten)]
    certificates: CertificateFlags,

    /// Which of the clusters on that NATS [default: default]
    #[arg(long, value_name = "NAME")]
    namespace: Option<String>,

    /// A .creds file, or one with an NKey's seed
    #[arg(long, value_name = "FILE")]
    nats_credentials: Option<PathBuf>,

    /// The deadline of each call [default: none]
    #[arg(long, value_name = "SECONDS")]
    timeout: Option<f64>,
}

#[derive(Args)]
pub struct ModelsFlags {
    /// Show this model's inputs and outputs
    model: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: Connection,
}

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
    connection: Connection,
}

pub fn models(flags: &ModelsFlags) -> Result<()> {
    flags.connection.run(async |client| {
        let (json, rows) = match &flags.model {
            None => {
                let models = client.models().await.map_err(failed)?;
                let json = models.iter().map(|it| json!({"name": it.name, "version": it.version, "state": it.state, "reason": it.reason}));
                let rows = models.iter().map(|it| {
                    let state = if it.reason.is_empty() { it.state.clone() } else { format!("{}: {}", it.state, it.reason) };
                    [it.name.clone(), it.version.map_or("-".to_owned(), |version| version.to_string()), state]
                });
                (json.collect(), Vec::from_iter([["Model", "Version", "State"].map(str::to_owned)].into_iter().chain(rows)))
            }
            Some(name) => {
                let model = client.model_metadata(name, None).await.map_err(failed)?;
                let (mut json, mut rows) = (json!({"name": model.name, "versions": model.versions, "platform": model.platform}), Vec::new());
                for (side, tensors) in [("input", model.inputs), ("output", model.outputs)] {
                    json[format!("{side}s")] = tensors.iter().map(|it| json!({"name": it.name, "datatype": it.data_type.name(), "shape": it.shape})).collect();
                    rows.extend(tensors.into_iter().map(|it| [side.to_owned(), it.name, format!("{} {:?}", it.data_type, it.shape)]));
                }
                (json, rows)
            }
        };
        if flags.json { say(Value::to_string(&json)) } else { print_table(&rows) }
        Ok(())
    })
}

/// Prints a line of JSON for each response.
pub fn infer(flags: &InferFlags) -> Result<()> {
    flags.connection.run(async |client| {
        let metadata =
            client.model_metadata(&flags.model, flags.model_version).await.map_err(failed)?;
        let mut request =
            flags.model_version.into_iter().fold(Request::new(&flags.model), Request::version);
        for input in &flags.inputs {
            request = inputs::add(request, input, &metadata)?;
        }
        for parameter in &flags.parameter {
            let (key, value) = parameter.split_once('=').ok_or_else(|| {
                Error::invalid(format!("--parameter takes KEY=VALUE, not {}", Quoted(parameter)))
            })?;
            request = request.parameter(
                key,
                serde_json::from_str::<Value>(value).unwrap_or_else(|_| value.into()),
            );
        }
        let request = flags.output.iter().fold(request, Request::output);
        let config = client.model_config(&flags.model, flags.model_version).await.ok();
        if !config
            .and_then(|config| config.model_transaction_policy)
            .is_some_and(|policy| policy.decoupled)
        {
            return print(
                client.infer(request).await.map_err(failed)?,
                flags.output_dir.as_deref(),
                "",
            )
            .await;
        }
        let mut responses = client.stream(request).await.map_err(failed)?;
        for number in 0.. {
            match responses.next().await.map_err(failed)? {
                Some(response) if response.names().next().is_some() || !response.is_final => {
                    print(response, flags.output_dir.as_deref(), &format!(".{number}")).await?;
                }
                _ => break,
            }
        }
        Ok(())
    })
}

impl Connection {
    fn run(&self, work: impl AsyncFnOnce(&Client) -> Result<()>) -> Result<()> {
        let mut builder = self
            .api_key
            .iter()
            .fold(Client::builder(&self.url), |builder, key| builder.api_key(key));
        let Credentials { authorities, identity } = self.certificates.read()?;
        builder = authorities.into_iter().fold(builder, |builder, pem| builder.ca_certificate(pem));
        builder = identity.into_iter().fold(builder, |builder, it| builder.identity(it.0, it.1));
        builder = self.namespace.iter().fold(builder, |builder, name| builder.namespace(name));
        if let Some(file) = &self.nats_credentials {
            builder = builder.nats_credentials(String::from_utf8_lossy(&read_text(file)?));
        }
        if let Some(seconds) = self.timeout {
            builder = builder.timeout(
                Duration::try_from_secs_f64(seconds)
                    .map_err(|error| Error::invalid(format!("--timeout: {error}")))?,
            );
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map_err(|error| Error::internal(error.to_string()))?.block_on(async {
            let client = builder.connect().await.map_err(|error| {
                failed(format!("{error}; --url takes a server's gRPC port, or a cluster's NATS"))
            })?;
            work(&client).await
        })
    }
}

async fn print(mut response: Response, folder: Option<&Path>, suffix: &str) -> Result<()> {
    let mut outputs = Vec::new();
    for name in Vec::from_iter(response.names().map(str::to_owned)) {
        let tensor = response.take(&name).await.map_err(failed)?;
        let about = |error: Error| error.context(format_args!("output {}", Quoted(&name)));
        let content = match folder {
            // The name is the server's, and must not lead out of the folder.
            Some(folder) => {
                save(&folder.join(format!("{}{suffix}.npy", name.replace('/', "_"))), &tensor)
            }
            None => data(&tensor),
        };
        let (head, content) = (
            json!({"name": name, "datatype": tensor.data_type().name(), "shape": tensor.shape()}),
            content.map_err(about)?,
        );
        outputs.push(with_member(&head, &content));
    }
    let mut head =
        json!({"model_name": response.model_name, "model_version": response.model_version});
    if !response.id.is_empty() {
        head["id"] = response.id.into();
    }
    if !response.parameters.is_empty() {
        head["parameters"] = json!(response.parameters);
    }
    say(with_member(&head, &format!(r#""outputs":[{}]"#, outputs.join(","))));
    Ok(())
}

fn data(tensor: &Tensor) -> Result<String> {
    let (shape, bytes) =
        (Shape::new(tensor.shape().iter().copied())?, tensor.to_bytes().map_err(failed)?);
    let json =
        despina_v2::tensor_to_json(&despina_tensor::Tensor::new(tensor.data_type(), shape, bytes)?);
    let json =
        json.map_err(|_| Error::invalid("it holds bytes that are not UTF-8; pass --output-dir"))?;
    Ok(format!(r#""data":{}"#, String::from_utf8_lossy(&json)))
}

fn save(file: &Path, tensor: &Tensor) -> Result<String> {
    let content = npy::write(tensor)?;
    let written =
        file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(file, content));
    written.map_err(|error| Error::invalid(format!("cannot write {}: {error}", file.display())))?;
    Ok(format!(r#""file":{}"#, json!(file.to_string_lossy())))
}

/// As text, since a tensor's data may hold `NaN`.
fn with_member(object: &Value, member: &str) -> String {
    format!("{},{member}}}", object.to_string().strip_suffix('}').unwrap_or_default())
}

fn print_table(rows: &[[String; 3]]) {
    let width = |at: usize| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0);
    let (first, second) = (width(0), width(1));
    for [a, b, c] in rows {
        say(format!("{a:first$}  {b:second$}  {c}").replace(char::is_control, " ").trim_end());
    }
}

fn failed(error: impl ToString) -> Error {
    Error::unavailable(error.to_string())
}
