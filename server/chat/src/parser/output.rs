//! Collects the deltas that a parser has found, and keeps count of its calls.

use std::{mem::take, sync::Arc};

use serde_json::Value;

use super::ParserConfig;
use crate::ContentDelta;

/// The content of one choice.
pub struct Output {
    config: Arc<ParserConfig>,
    /// The number of calls that have begun, including any that are not passed on.
    call_count: usize,
    /// The arguments so far of each call that is passed on.
    arguments: Vec<String>,
    /// The deltas that have not been returned yet.
    deltas: Vec<ContentDelta>,
}

impl Output {
    pub fn new(config: Arc<ParserConfig>) -> Self {
        Self { config, call_count: 0, arguments: Vec::new(), deltas: Vec::new() }
    }

    pub fn take_deltas(&mut self) -> Vec<ContentDelta> {
        take(&mut self.deltas)
    }

    /// Returns whether there are calls, and the arguments of each are complete JSON.
    pub fn has_complete_calls(&self) -> bool {
        let is_json = |text: &String| serde_json::from_str::<Value>(text).is_ok();
        !self.arguments.is_empty() && self.arguments.iter().all(is_json)
    }

    pub fn push(&mut self, delta: ContentDelta) {
        delta.append_to(&mut self.deltas);
    }

    pub fn begin_call(&mut self, name: String) {
        let index = self.call_count;
        self.call_count += 1;
        if let Some(format) = self.config.call_format
            && (index == 0 || self.config.allows_parallel_calls)
        {
            let id = format.new_call_id(&name, self.config.earlier_call_count + index);
            self.deltas.push(ContentDelta::ToolCallStart { index, id, name });
            self.arguments.push(String::new());
        }
    }

    /// Adds JSON text to the arguments of the latest call.
    pub fn push_arguments(&mut self, text: String) {
        let index = self.call_count.saturating_sub(1);
        if let Some(arguments) = self.arguments.get_mut(index).filter(|_| !text.is_empty()) {
            *arguments += &text;
            self.push(ContentDelta::ToolCallArguments { index, text });
        }
    }

    /// Takes over the content of an output that has all the calls of the choice.
    pub fn adopt(&mut self, other: Self) {
        self.call_count = other.call_count;
        self.arguments = other.arguments;
        for delta in other.deltas {
            self.push(delta);
        }
    }
}
