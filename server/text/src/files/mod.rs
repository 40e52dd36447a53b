//! Reads what a Hugging Face folder says about a model's text, as `transformers` reads it.
//!
//! A folder's tokenizer.json is not the whole truth. `AutoTokenizer` chooses a class, which rebuilds
//! some of the rules, and the files beside tokenizer.json add tokens and change their flags. A server
//! that skipped those steps would give a model other ids than it was trained on, and no error would
//! show it. So each key of these files is applied, is known to be harmless, or gets an error or a
//! warning.
//!
//! | File | Job |
//! |---|---|
//! | `parts.rs` | Gathers a folder's tokenizer, chat templates, end tokens and sampling defaults |
//! | `tokenizer.rs` | Amends tokenizer.json with tokenizer_config.json and the older files |
//! | `tokenizer_class.rs` | Which class `AutoTokenizer` chooses, and each class's special tokens |
//! | `class_rules.rs` | What each class changes in tokenizer.json |
//! | `tiktoken.rs` | Reads tiktoken.model or tekken.json, where there is no tokenizer.json |
//! | `chat_templates.rs` | Finds the chat templates among the files that may hold them |
//! | `end_tokens.rs` | Finds the tokens that end an answer |
//! | `added_tokens.rs` | Edits the list of added tokens |
//! | `generation_config.rs` | Which keys of generation_config.json are applied |
//! | `config_file.rs` | Reads one JSON file, and words the warning about its unknown keys |

mod added_tokens;
mod chat_templates;
mod class_rules;
mod config_file;
mod end_tokens;
mod generation_config;
mod parts;
mod tiktoken;
mod tokenizer;
mod tokenizer_class;

pub use self::{
    config_file::unknown_keys,
    parts::{LanguageParts, stated_sizes},
    tokenizer::{ConfiguredTokenizer, load_tokenizer},
};
