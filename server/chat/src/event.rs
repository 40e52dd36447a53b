//! The typed events that a model's answer is parsed into.

use despina_text::{Token, TokenLogprobs};

/// What is new in one choice of an answer. Without streaming, one event may hold the whole choice.
#[derive(Default)]
pub struct ChatEvent {
    /// The index of the choice. The choices of a request's first prompt come first.
    pub choice: usize,
    pub content: Vec<ContentDelta>,
    pub logprobs: Logprobs,
    /// Why the choice ended. Only its last event has a reason.
    pub finish_reason: Option<FinishReason>,
}

impl ChatEvent {
    /// Adds the next event of the same choice to this one.
    pub fn append(&mut self, next: Self) {
        for delta in next.content {
            delta.append_to(&mut self.content);
        }
        self.logprobs.append(next.logprobs);
        self.finish_reason = next.finish_reason;
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.content.is_empty()
            && self.logprobs.tokens.is_empty()
            && self.logprobs.first_prompt_token.is_none()
            && self.finish_reason.is_none()
    }
}

/// A new piece of an answer's content.
#[derive(Clone, Debug, PartialEq)]
pub enum ContentDelta {
    Reasoning(String),
    Text(String),
    /// The start of a tool call. `index` counts the calls of the choice.
    ToolCallStart {
        index: usize,
        id: String,
        name: String,
    },
    /// More of the JSON text of the latest call's arguments.
    ToolCallArguments {
        index: usize,
        text: String,
    },
}

impl ContentDelta {
    /// Adds this delta to `deltas`. A delta that continues the last one is joined to it, and an empty
    /// text is dropped.
    pub(crate) fn append_to(self, deltas: &mut Vec<Self>) {
        match (deltas.last_mut(), self) {
            (Some(Self::Reasoning(joined)), Self::Reasoning(text))
            | (Some(Self::Text(joined)), Self::Text(text))
            | (
                Some(Self::ToolCallArguments { text: joined, .. }),
                Self::ToolCallArguments { text, .. },
            ) => *joined += &text,
            (_, Self::Reasoning(text) | Self::Text(text)) if text.is_empty() => {}
            (_, delta) => deltas.push(delta),
        }
    }
}

/// The log-probabilities of an event's tokens. They are empty unless the request asked for them.
#[derive(Clone, Default)]
pub struct Logprobs {
    /// The first token of an echoed prompt, which comes before `tokens` and has no log-probability.
    pub first_prompt_token: Option<Token>,
    /// The number of characters that an echoed prompt's tokens spell and its text lacks, such as
    /// those of a BOS token that the tokenizer added.
    pub hidden_characters: usize,
    pub tokens: Vec<TokenLogprobs>,
}

impl Logprobs {
    fn append(&mut self, next: Self) {
        self.first_prompt_token = self.first_prompt_token.or(next.first_prompt_token);
        self.hidden_characters += next.hidden_characters;
        self.tokens.extend(next.tokens);
    }
}

/// Returns the number of characters that begin in a token's bytes, which need not be whole UTF-8.
pub fn character_count(bytes: &[u8]) -> usize {
    let is_continuation = |byte: u8| byte & 0xc0 == 0x80;
    bytes.iter().filter(|&&byte| !is_continuation(byte)).count()
}

/// The reason that a choice ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FinishReason {
    /// The model ended its turn, or wrote a stop string.
    Stop,
    /// The answer reached `max_tokens` or the end of the context.
    Length,
    /// The model stopped after one or more complete tool calls.
    ToolCalls,
}

/// The token counts of a request, over all of its prompts and choices.
#[derive(Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    /// The number of prompt tokens that were found in the prefix cache.
    pub cached_tokens: usize,
    pub completion_tokens: usize,
}

impl Usage {
    pub fn total_tokens(&self) -> usize {
        self.prompt_tokens + self.completion_tokens
    }
}

#[cfg(test)]
mod tests {
    use super::{ContentDelta::*, *};

    #[test]
    fn appended_events_join_only_deltas_of_one_kind() {
        let event =
            |content, finish_reason| ChatEvent { content, finish_reason, ..Default::default() };
        let mut whole = event(vec![Reasoning("a".into())], None);
        whole.append(event(vec![Reasoning("b".into()), Text("c".into())], None));
        whole.append(event(
            vec![Reasoning(String::new()), Text("d".into())],
            Some(FinishReason::Stop),
        ));
        assert_eq!(whole.content, [Reasoning("ab".into()), Text("cd".into())]);
        assert_eq!(whole.finish_reason, Some(FinishReason::Stop));
    }
}
