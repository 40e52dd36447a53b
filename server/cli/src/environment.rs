//! Flags from the environment. Nobody may have set a variable knowingly, so an error names it.

use std::{env, ffi::OsString};

use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource};
use despina_tensor::Error;

const SECRETS: [&str; 4] =
    ["api-key", "admin-key", "http-restricted-api", "grpc-restricted-protocol"];

/// Reads the command line and the environment, or exits with what is wrong with them.
pub fn parse(command: Command) -> ArgMatches {
    let command = command.mut_subcommand("serve", with_variables);
    let error = match command.clone().try_get_matches() {
        Ok(matches) => return matches,
        Err(error) if !error.use_stderr() => error.exit(),
        Err(error) => error,
    };
    let message = error.to_string();
    let mut suspects = Vec::new();
    for name in set_variables(&command) {
        match without(command.clone(), &name).try_get_matches() {
            Ok(_) => {
                suspects = vec![name];
                break;
            }
            Err(other) if other.to_string() != message => suspects.push(name),
            Err(_) => {}
        }
    }
    let _ = error.print();
    if !suspects.is_empty() {
        let _ = std::io::Write::write_all(&mut std::io::stderr(), advice(&suspects).as_bytes());
    }
    std::process::exit(error.exit_code())
}

/// A line that names the variables whose flags or values an error mentions, or else nothing.
pub fn blame(command: Command, matches: &ArgMatches, error: &Error) -> String {
    let command = command.mut_subcommand("serve", with_variables);
    let Some((name, matches)) = matches.subcommand() else { return String::new() };
    let is_mentioned = |arg: &&Arg| {
        let id = arg.get_id().as_str();
        let flag = arg.get_long().map(|flag| format!("--{flag}"));
        let values = matches.get_raw(id).into_iter().flatten();
        let mut words = values.map(|value| value.to_string_lossy().into_owned()).chain(flag);
        matches.value_source(id) == Some(ValueSource::EnvVariable)
            && words.any(|word| mentions(error.message(), &word))
    };
    let args = command.find_subcommand(name).into_iter().flat_map(Command::get_arguments);
    let names = Vec::from_iter(args.filter(is_mentioned).filter_map(Arg::get_env).map(Into::into));
    if names.is_empty() { String::new() } else { advice(&names) }
}

/// Whether the word is there, other than as a part of a longer one.
fn mentions(message: &str, word: &str) -> bool {
    let is_letter = |letter: char| letter.is_alphanumeric() || letter == '-';
    !word.is_empty()
        && message.match_indices(word).any(|(at, _)| {
            !message[..at].ends_with(is_letter)
                && !message[at + word.len()..].starts_with(is_letter)
        })
}

fn advice(names: &[OsString]) -> String {
    let names = Vec::from_iter(names.iter().map(|name| name.to_string_lossy())).join(", ");
    format!("note: the environment sets {names}; change or unset that, or pass the flag instead\n")
}

/// Lets `DESPINA_HTTP_PORT` stand for `--http-port`, and so on. Semicolons part repeated values.
fn with_variables(command: Command) -> Command {
    command.mut_args(|arg| {
        let Some(flag) = arg.get_long() else { return arg };
        let name = format!("DESPINA_{}", flag.to_uppercase().replace('-', "_"));
        if is_service_link(&name) {
            return arg;
        }
        // A key that was cut at a semicolon would become two weak ones.
        let repeats = matches!(arg.get_action(), ArgAction::Append) && !SECRETS.contains(&flag);
        arg.env(name).hide_env(true).value_delimiter(repeats.then_some(';'))
    })
}

/// For a Service named `despina-metrics`, Kubernetes sets `DESPINA_METRICS_PORT=tcp://ADDRESS:PORT` in
/// each pod of its namespace. Its other variables end in ways that no flag does.
fn is_service_link(name: &str) -> bool {
    let is_link =
        |value: String| ["tcp://", "udp://", "sctp://"].iter().any(|it| value.starts_with(it));
    name.ends_with("_PORT") && env::var(name).is_ok_and(is_link)
}

fn set_variables(command: &Command) -> Vec<OsString> {
    let args = command.get_subcommands().flat_map(Command::get_arguments);
    let names = args.filter_map(Arg::get_env).filter(|name| env::var_os(name).is_some());
    let mut names = Vec::from_iter(names.map(OsString::from));
    names.sort();
    names.dedup();
    names
}

fn without(command: Command, name: &OsString) -> Command {
    let unbind = |arg: Arg| if arg.get_env() == Some(name) { arg.env(None::<&str>) } else { arg };
    command.mut_subcommands(|subcommand| subcommand.mut_args(unbind))
}
