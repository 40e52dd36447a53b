//! Chat templates, rendered as `transformers` renders them.

mod arguments;
mod filters;
mod json;
mod printing;
mod python;
mod rewrite;
mod strings;
mod views;

use std::{collections::BTreeMap, io, sync::LazyLock};

use despina_base::text_file;
use despina_tensor::{Error, Result};
use minijinja::{Environment, ErrorKind, syntax::SyntaxConfig, value::Serde};
use serde_json::{Map, Value};

/// Instructions. Long conversations with many tools take a few hundred thousand.
const FUEL: u64 = 5_000_000;
pub const MAX_PROMPT_BYTES: usize = 32 << 20;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(environment);

#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Templates {
    /// By name: `default`, and perhaps `tool_use`.
    pub sources: BTreeMap<String, String>,
    /// `bos_token` and its like.
    pub special_tokens: Map<String, Value>,
}

impl Templates {
    pub fn choose(&self, has_tools: bool) -> Option<&str> {
        let for_tools = self.sources.get("tool_use").filter(|_| has_tools);
        for_tools.or(self.sources.get("default")).map(String::as_str)
    }
}

/// Whether a template can be parsed.
pub fn check(source: &str) -> Result<()> {
    ENVIRONMENT.template_from_str(&adapt(source)).map(drop).map_err(explain)
}

/// Bounds the steps and the output. It cannot bound the memory of a template that means harm.
pub fn render(source: &str, variables: &Map<String, Value>) -> Result<String> {
    let source = adapt(source);
    let mut output = Bounded(Vec::new());
    let template = ENVIRONMENT.template_from_str(&source).map_err(explain)?;
    template.render_captured_to(Serde(variables), &mut output).map_err(explain)?;
    Ok(String::from_utf8_lossy(&output.0).into_owned())
}

fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build();
    environment.set_syntax(syntax.expect("the delimiters are the usual ones"));
    environment.set_fuel(Some(FUEL));
    environment.set_recursion_limit(200);
    python::install(&mut environment);
    environment
}

/// An editor's byte order mark is no part of a template.
fn adapt(source: &str) -> String {
    rewrite::rewrite(text_file::str_without_bom(source), ENVIRONMENT.syntax().clone())
}

fn explain(error: minijinja::Error) -> Error {
    let line = error.line().map(|line| format!(" at line {line}")).unwrap_or_default();
    let detail = error.detail().unwrap_or_default();
    let detail = &detail[..detail.floor_char_boundary(1000)];
    Error::invalid(match error.kind() {
        _ if python::is_raised(&error) => {
            format!("the chat template refused the request: {detail}")
        }
        ErrorKind::OutOfFuel => format!("the chat template went over its limit of {FUEL} steps"),
        ErrorKind::WriteFailure => {
            format!("the chat template went over its limit of {MAX_PROMPT_BYTES} bytes")
        }
        kind => format!("the chat template failed{line}: {kind}: {detail}"),
    })
}

struct Bounded(Vec<u8>);

impl io::Write for Bounded {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.len() + bytes.len() > MAX_PROMPT_BYTES {
            return Err(io::ErrorKind::FileTooLarge.into());
        }
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
