//! `despina models`: lists a server's models, or shows the inputs and outputs of one.

use clap::Args;
use despina_client::{Client, TensorMetadata};
use despina_tensor::Result;
use serde_json::{Value, json};

use super::{client_error, connection::ConnectionFlags};
use crate::print_line;

#[derive(Args)]
pub struct ModelsFlags {
    /// Show this model's inputs and outputs
    model: Option<String>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    connection: ConnectionFlags,
}

/// One line of a table, which has three columns.
type TableRow = [String; 3];

pub fn run(flags: &ModelsFlags) -> Result<()> {
    flags.connection.with_client(async |client| match &flags.model {
        Some(name) => show_model(client, name, flags).await,
        None => list_models(client, flags).await,
    })
}

async fn list_models(client: &Client, flags: &ModelsFlags) -> Result<()> {
    let models = client.models().await.map_err(client_error)?;
    if flags.json {
        let entries = models.iter().map(|model| {
            json!({
                "name": model.name,
                "version": model.version,
                "state": model.state,
                "reason": model.reason,
            })
        });
        print_line(entries.collect::<Value>());
        return Ok(());
    }
    let mut rows = vec![["Model", "Version", "State"].map(str::to_owned)];
    for model in &models {
        let version = model.version.map_or("-".to_owned(), |version| version.to_string());
        let state = if model.reason.is_empty() {
            model.state.clone()
        } else {
            format!("{}: {}", model.state, model.reason)
        };
        rows.push([model.name.clone(), version, state]);
    }
    print_table(&rows);
    Ok(())
}

async fn show_model(client: &Client, name: &str, flags: &ModelsFlags) -> Result<()> {
    let model = client.model_metadata(name, None).await.map_err(client_error)?;
    if flags.json {
        print_line(json!({
            "name": model.name,
            "versions": model.versions,
            "platform": model.platform,
            "inputs": tensors_to_json(&model.inputs),
            "outputs": tensors_to_json(&model.outputs),
        }));
        return Ok(());
    }
    let mut rows = Vec::new();
    for (direction, tensors) in [("input", model.inputs), ("output", model.outputs)] {
        for tensor in tensors {
            let type_and_shape = format!("{} {:?}", tensor.data_type, tensor.shape);
            rows.push([direction.to_owned(), tensor.name, type_and_shape]);
        }
    }
    print_table(&rows);
    Ok(())
}

fn tensors_to_json(tensors: &[TensorMetadata]) -> Value {
    let to_json = |tensor: &TensorMetadata| json!({"name": tensor.name, "datatype": tensor.data_type.name(), "shape": tensor.shape});
    tensors.iter().map(to_json).collect()
}

fn print_table(rows: &[TableRow]) {
    let width =
        |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let first_width = width(0);
    let second_width = width(1);
    for [first, second, third] in rows {
        let line = format!("{first:first_width$}  {second:second_width$}  {third}");
        // The text comes from the server, and must not be able to drive the terminal.
        print_line(line.replace(char::is_control, " ").trim_end());
    }
}
