//! Finds a folder's chat templates, which may be in any of several files.

use std::{collections::BTreeMap, path::Path};

use despina_tensor::Result;
use serde_json::Value;

use super::{LanguageParts, config_file::read_object};

/// The name of each chat template that can have a file of its own, and that file.
const TEMPLATE_FILES: [(&str, &str); 2] =
    [("default", "chat_template.jinja"), ("tool_use", "additional_chat_templates/tool_use.jinja")];

/// The files that may have the key `chat_template`, of which the first that has it counts. A model
/// with a vision tower may keep its template only in the last two, which are its processor's.
const CONFIG_FILES: [&str; 3] =
    ["tokenizer_config.json", "chat_template.json", "processor_config.json"];

/// Returns the source of each chat template by its name. A template's own file wins over the
/// template of that name in a config, and a chat_template.jinja replaces them all.
pub fn read_templates(folder: &Path) -> Result<BTreeMap<String, String>> {
    let mut from_files = BTreeMap::new();
    for (name, file) in TEMPLATE_FILES {
        let file = folder.join(file);
        if file.exists() {
            from_files.insert(name.to_owned(), LanguageParts::read_template(&file)?);
        }
    }
    if from_files.contains_key("default") {
        return Ok(from_files);
    }
    let mut templates = BTreeMap::new();
    for file in CONFIG_FILES {
        templates = templates_in(read_object(folder, file)?.get("chat_template"));
        if !templates.is_empty() {
            break;
        }
    }
    templates.extend(from_files);
    Ok(templates)
}

/// Reads the value of `chat_template`, which is one source or a list of sources with their names.
fn templates_in(value: Option<&Value>) -> BTreeMap<String, String> {
    let mut templates = BTreeMap::new();
    match value {
        Some(Value::String(source)) => {
            templates.insert("default".to_owned(), source.clone());
        }
        Some(Value::Array(entries)) => {
            for entry in entries {
                if let Some(name) = entry["name"].as_str()
                    && let Some(source) = entry["template"].as_str()
                {
                    templates.insert(name.to_owned(), source.to_owned());
                }
            }
        }
        _ => {}
    }
    templates
}
