//! Lets a variable such as `DESPINA_HTTP_PORT` stand for a flag of `despina serve`.
//!
//! The user may not know that such a variable is set, so an error that one has caused names it.

use std::{
    env,
    ffi::OsString,
    io::{self, Write},
    process,
};

use clap::{Arg, ArgAction, ArgMatches, Command, parser::ValueSource};
use despina_tensor::Error;

/// The repeatable flags whose values are secrets. Their variables are never split at semicolons,
/// since a key that was cut would become two weak ones.
const SECRET_FLAGS: [&str; 4] =
    ["api-key", "admin-key", "http-restricted-api", "grpc-restricted-protocol"];

/// Parses the command line and the environment, or exits with what is wrong with them.
pub fn parse_with_variables(command: Command) -> ArgMatches {
    let command = command.mut_subcommand("serve", bind_variables);
    let error = match command.clone().try_get_matches() {
        Ok(matches) => return matches,
        // clap reports `--help` and `--version` as errors that go to standard output.
        Err(error) if !error.use_stderr() => error.exit(),
        Err(error) => error,
    };
    let causes = variables_that_cause(&command, &error);
    let _ = error.print();
    let _ = io::stderr().write_all(note_about(&causes).as_bytes());
    process::exit(error.exit_code())
}

/// Finds the variables that have a part in a parsing error, by parsing again without each in turn.
fn variables_that_cause(command: &Command, error: &clap::Error) -> Vec<OsString> {
    let message = error.to_string();
    let mut causes = Vec::new();
    for name in variables_in_use(command) {
        match unbind_variable(command.clone(), &name).try_get_matches() {
            Ok(_) => return vec![name],
            Err(other) if other.to_string() != message => causes.push(name),
            Err(_) => {}
        }
    }
    causes
}

/// Returns a line that names the variables whose flags or values a command's error mentions. It is
/// empty if there are none.
pub fn note_for_error(command: Command, matches: &ArgMatches, error: &Error) -> String {
    let command = command.mut_subcommand("serve", bind_variables);
    let Some((subcommand, matches)) = matches.subcommand() else { return String::new() };
    let is_from_variable =
        |arg: &&Arg| matches.value_source(arg.get_id().as_str()) == Some(ValueSource::EnvVariable);
    let is_mentioned = |arg: &&Arg| {
        let flag = arg.get_long().map(|flag| format!("--{flag}"));
        let values = matches.get_raw(arg.get_id().as_str()).into_iter().flatten();
        let mut words = values.map(|value| value.to_string_lossy().into_owned()).chain(flag);
        words.any(|word| contains_word(error.message(), &word))
    };
    let args = command.find_subcommand(subcommand).into_iter().flat_map(Command::get_arguments);
    let mentioned = args.filter(is_from_variable).filter(is_mentioned);
    let names: Vec<OsString> = mentioned.filter_map(Arg::get_env).map(OsString::from).collect();
    note_about(&names)
}

/// Returns whether `message` has `word` in it, other than as a part of a longer word.
fn contains_word(message: &str, word: &str) -> bool {
    let is_letter = |letter: char| letter.is_alphanumeric() || letter == '-';
    !word.is_empty()
        && message.match_indices(word).any(|(start, _)| {
            !message[..start].ends_with(is_letter)
                && !message[start + word.len()..].starts_with(is_letter)
        })
}

/// Returns the note that follows an error which these variables have caused, or nothing if none has.
fn note_about(names: &[OsString]) -> String {
    if names.is_empty() {
        return String::new();
    }
    let names: Vec<_> = names.iter().map(|name| name.to_string_lossy()).collect();
    let names = names.join(", ");
    format!("note: the environment sets {names}; change or unset that, or pass the flag instead\n")
}

/// Gives each flag of a command its variable. Semicolons separate the values of a repeatable flag.
fn bind_variables(command: Command) -> Command {
    command.mut_args(|arg| {
        let Some(flag) = arg.get_long() else { return arg };
        let name = format!("DESPINA_{}", flag.to_uppercase().replace('-', "_"));
        if is_kubernetes_service_link(&name) {
            return arg;
        }
        let is_list =
            matches!(arg.get_action(), ArgAction::Append) && !SECRET_FLAGS.contains(&flag);
        arg.env(name).hide_env(true).value_delimiter(is_list.then_some(';'))
    })
}

/// Returns whether Kubernetes has set a variable, and not the user.
///
/// For a Service named `despina-metrics`, Kubernetes sets `DESPINA_METRICS_PORT=tcp://ADDRESS:PORT` in
/// each pod of its namespace. Its other variables end in ways that no flag does.
fn is_kubernetes_service_link(name: &str) -> bool {
    let is_link = |value: String| {
        ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme))
    };
    name.ends_with("_PORT") && env::var(name).is_ok_and(is_link)
}

/// Returns the names of the variables that stand for a flag and are set.
fn variables_in_use(command: &Command) -> Vec<OsString> {
    let args = command.get_subcommands().flat_map(Command::get_arguments);
    let names = args.filter_map(Arg::get_env).filter(|name| env::var_os(name).is_some());
    let mut names: Vec<_> = names.map(OsString::from).collect();
    names.sort();
    names.dedup();
    names
}

/// Returns the command as it would be if no flag read this variable.
fn unbind_variable(command: Command, name: &OsString) -> Command {
    let unbind = |arg: Arg| if arg.get_env() == Some(name) { arg.env(None::<&str>) } else { arg };
    command.mut_subcommands(|subcommand| subcommand.mut_args(unbind))
}
