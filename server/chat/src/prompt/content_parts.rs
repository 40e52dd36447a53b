//! Decides whether a template gets a message's content as one string or as a list of parts.
//!
//! Most templates expect a string. Some, such as those of multimodal models, show the content of
//! certain roles only if it is a list of `{"type": "text", "text": ...}`.

use std::collections::{BTreeSet, HashMap};

use despina_tensor::Result;
use serde_json::{Value, json};

use super::{
    omissions::{Omission, find_by_tagging},
    variables::{Render, Variables, items, messages_mut, role},
};
use crate::ContentPart;

/// What is needed to turn a request's messages from strings into lists of parts.
#[derive(Default)]
pub struct ContentParts {
    /// The roles whose messages the template gets as parts.
    roles: BTreeSet<String>,
    /// The parts of each message that came in several, by the string that they were joined into.
    original_parts: HashMap<String, Vec<Value>>,
    /// Whether any of those parts is reasoning, which a string has no place for.
    has_thinking: bool,
}

impl ContentParts {
    /// Joins a message's parts into one string, and remembers them for [`Self::apply`].
    pub fn join(&mut self, mut parts: Vec<ContentPart>) -> String {
        if let [ContentPart::Text(text)] = &mut parts[..] {
            return std::mem::take(text);
        }
        let mut texts = Vec::new();
        let mut objects = Vec::new();
        for part in &parts {
            let (kind, text) = match part {
                ContentPart::Text(text) => ("text", text),
                ContentPart::Thinking(text) => ("thinking", text),
            };
            texts.push(text.as_str());
            objects.push(json!({"type": kind, kind: text}));
        }
        let joined = texts.join("\n");
        if !objects.is_empty() {
            self.has_thinking |= objects.iter().any(is_thinking);
            self.original_parts.insert(joined.clone(), objects);
        }
        joined
    }

    /// Returns the roles of whose messages the template shows more as parts than as strings.
    pub fn find_roles(variables: &Variables, render: Render<'_>) -> BTreeSet<String> {
        let messages = &variables["messages"];
        let role_at = |&index: &usize| role(&messages[index]).to_owned();
        let omitted_with = |roles: &BTreeSet<String>| omitted_messages(variables, roles, render);
        let Ok(omitted) = omitted_with(&BTreeSet::new()) else {
            // The template fails on strings, so the likeliest sets of roles are tried in turn.
            let main_roles = BTreeSet::from(["user", "assistant"].map(str::to_owned));
            let all_roles = items(messages).map(|message| role(message).to_owned()).collect();
            return [main_roles, all_roles]
                .into_iter()
                .find(|roles| omitted_with(roles).is_ok_and(|omitted| omitted.is_empty()))
                .unwrap_or_default();
        };
        if omitted.is_empty() {
            return BTreeSet::new();
        }
        let candidates = omitted.iter().map(role_at).collect();
        let Ok(still_omitted) = omitted_with(&candidates) else { return BTreeSet::new() };
        omitted.difference(&still_omitted).map(role_at).collect()
    }

    pub fn set_roles(&mut self, roles: BTreeSet<String>) {
        self.roles = roles;
    }

    /// Returns whether [`Self::apply`] can change anything.
    pub fn is_needed(&self) -> bool {
        !self.roles.is_empty() || self.has_thinking
    }

    /// Turns the content of each message that has one of the roles, or reasoning, into a list of parts.
    pub fn apply(&self, variables: &mut Variables) {
        for message in messages_mut(variables) {
            let Some(text) = message["content"].as_str() else { continue };
            let original = self.original_parts.get(text);
            if self.roles.contains(role(message))
                || original.is_some_and(|parts| parts.iter().any(is_thinking))
            {
                let one_part = || vec![json!({"type": "text", "text": text})];
                message["content"] = original.cloned().unwrap_or_else(one_part).into();
            }
        }
    }
}

fn is_thinking(part: &Value) -> bool {
    part["type"] == "thinking"
}

/// Returns the indices of the messages whose text the template leaves out, when it gets those of
/// `roles` as parts.
fn omitted_messages(
    variables: &Variables,
    roles: &BTreeSet<String>,
    render: Render<'_>,
) -> Result<BTreeSet<usize>> {
    let parts = ContentParts { roles: roles.clone(), ..ContentParts::default() };
    let omissions = find_by_tagging(variables, &|tagged| {
        let mut tagged = tagged.clone();
        parts.apply(&mut tagged);
        render(&tagged)
    })?;
    Ok(omissions.into_iter().filter_map(Omission::message_index).collect())
}
