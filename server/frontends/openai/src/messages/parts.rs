//! Gives a message's text as a list of parts to a template that shows it in no other form.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::{
    Variables,
    general::{items, messages},
    tags::{Part, Render, try_tags},
};

#[derive(Default)]
pub struct Parts {
    /// Those whose messages go as parts.
    roles: BTreeSet<String>,
    /// The texts that came in several parts, by what they were joined to.
    given: HashMap<String, Vec<String>>,
}

impl Parts {
    pub fn remember(&mut self, texts: Vec<String>) {
        if texts.len() > 1 {
            self.given.insert(texts.join("\n"), texts);
        }
    }

    /// Finds the roles of which the template shows more as parts than as strings.
    pub fn choose_roles(variables: &Variables, render: Render<'_>) -> BTreeSet<String> {
        let all = &variables["messages"];
        let role = |message: &Value| message["role"].as_str().unwrap_or_default().to_owned();
        let lost_with = |roles: &BTreeSet<String>| {
            let parts = Self { roles: roles.clone(), ..Self::default() };
            let lost = try_tags(variables, &|tagged| {
                let mut tagged = tagged.clone();
                parts.apply(&mut tagged);
                render(&tagged)
            });
            lost.map(|lost| BTreeSet::from_iter(lost.into_iter().filter_map(Part::text_of)))
        };
        let Ok(lost) = lost_with(&BTreeSet::new()) else {
            let every = BTreeSet::from_iter(items(all).map(role));
            let speakers = BTreeSet::from(["user", "assistant"].map(str::to_owned));
            return [speakers, every]
                .into_iter()
                .find(|roles| lost_with(roles).is_ok_and(|lost| lost.is_empty()))
                .unwrap_or_default();
        };
        if lost.is_empty() {
            return BTreeSet::new();
        }
        let suspects = BTreeSet::from_iter(lost.iter().map(|&at| role(&all[at])));
        let Ok(still_lost) = lost_with(&suspects) else { return BTreeSet::new() };
        lost.difference(&still_lost).map(|&at| role(&all[at])).collect()
    }

    pub fn set_roles(&mut self, roles: BTreeSet<String>) {
        self.roles = roles;
    }

    pub fn is_needed(&self) -> bool {
        !self.roles.is_empty()
    }

    pub fn apply(&self, variables: &mut Variables) {
        let part = |text: &str| json!({"type": "text", "text": text});
        for message in messages(variables) {
            if message["role"].as_str().is_some_and(|role| self.roles.contains(role))
                && let Some(text) = message["content"].as_str()
            {
                let parts: Value = match self.given.get(text) {
                    Some(texts) => texts.iter().map(|text| part(text)).collect(),
                    None => json!([part(text)]),
                };
                message["content"] = parts;
            }
        }
    }
}
