//! Prints the summary at start-up: each model's state, and where the server listens.

use std::net::SocketAddr;

use despina_core::{IndexEntry, ModelState, Models};
use despina_net::PortKind;
use despina_telemetry::log::print_line;

pub fn print_models(index: &[IndexEntry], models: &Models) {
    if index.is_empty() {
        return print_line("No models: the layout is REPOSITORY/MODEL/1/model.onnx");
    }
    let width =
        index.iter().map(|entry| entry.name.chars().count()).fold("Model".len(), usize::max);
    print_line(format_args!("{:width$}  Version  State", "Model"));
    for IndexEntry { name, version, state, reason } in index {
        let state = match (state, models.resolve(name, *version)) {
            (Some(ModelState::Ready), Ok(model)) => format!("READY on {}", model.engine()),
            (Some(state), _) => format!("{}: {}", state.name(), reason.replace('\n', "; ")),
            (None, _) => "not loaded".to_owned(),
        };
        let version = version.map_or("-".to_owned(), |version| version.to_string());
        print_line(format_args!("{name:width$}  {version:7}  {state}"));
    }
}

pub fn print_addresses(addresses: &[(PortKind, SocketAddr)]) {
    print_line("");
    for (port, address) in addresses {
        print_line(format_args!("{:8} {address}", port.name()));
    }
}
