//! Chat templates, rendered to the same bytes as `transformers` renders them.
//!
//! A model's chat template is a Jinja program that was written and tested in Python, and it leans on
//! Python freely: on string methods, on `%` formatting, and on the way that a dict or a float prints.
//! minijinja runs the program here, and differs from Python in many such details. A prompt that
//! differs by one space is no longer what the model was trained on, so this folder closes those gaps.
//!
//! | File | Job |
//! |---|---|
//! | `environment.rs` | Sets up minijinja, with the functions and tests that templates expect |
//! | `rewrite.rs` | Rewrites operators in a template's source, where minijinja has no hook |
//! | `filters.rs` | Jinja's filters that minijinja lacks, or has in another form |
//! | `tojson.rs` | The `tojson` filter of `transformers` |
//! | `strings.rs` | The methods of Python's `str` |
//! | `printing.rs` | Python's `str()`, `repr()` and `%` formatting |
//! | `objects.rs` | Python's generators, and a dict's views and methods |
//! | `arguments.rs` | Binds arguments by position or by name |
//! | `errors.rs` | Errors and limits |

mod arguments;
mod environment;
mod errors;
mod filters;
mod objects;
mod printing;
mod rewrite;
mod strings;
mod tojson;

use std::{collections::BTreeMap, io, sync::LazyLock};

use despina_base::text_file;
use despina_tensor::Result;
use minijinja::{Environment, value::Serde};
use serde_json::{Map, Value};

pub use self::errors::MAX_PROMPT_BYTES;
use self::errors::to_client_error;

static ENVIRONMENT: LazyLock<Environment<'static>> = LazyLock::new(environment::new);

/// A model's chat templates, and the special tokens that they can name.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Templates {
    /// The source of each template by its name, which is `default` or `tool_use`.
    pub sources: BTreeMap<String, String>,
    /// The text of each special token by its name, such as `bos_token`.
    pub special_tokens: Map<String, Value>,
}

impl Templates {
    /// Returns the source of the template for a request, or `None` if the model has none.
    pub fn choose(&self, has_tools: bool) -> Option<&str> {
        let for_tools = if has_tools { self.sources.get("tool_use") } else { None };
        for_tools.or(self.sources.get("default")).map(String::as_str)
    }
}

/// Checks that a template can be parsed.
pub fn check(source: &str) -> Result<()> {
    ENVIRONMENT.template_from_str(&for_minijinja(source)).map(drop).map_err(to_client_error)
}

/// Renders a template, with limits on its instructions and its output.
///
/// Nothing here can limit the memory that a hostile template takes, so a template that comes from a
/// client must be rendered in a separate process.
pub fn render(source: &str, variables: &Map<String, Value>) -> Result<String> {
    let source = for_minijinja(source);
    let mut output = LimitedOutput(Vec::new());
    let template = ENVIRONMENT.template_from_str(&source).map_err(to_client_error)?;
    template.render_captured_to(Serde(variables), &mut output).map_err(to_client_error)?;
    Ok(String::from_utf8_lossy(&output.0).into_owned())
}

/// Returns a template's source as minijinja needs it, and without an editor's byte order mark.
fn for_minijinja(source: &str) -> String {
    rewrite::rewrite(text_file::str_without_bom(source), ENVIRONMENT.syntax().clone())
}

/// A buffer that refuses to grow beyond [`MAX_PROMPT_BYTES`].
struct LimitedOutput(Vec<u8>);

impl io::Write for LimitedOutput {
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
