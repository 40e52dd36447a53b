//! The markers of Harmony, the format of gpt-oss, in which an answer is a series of messages.
//!
//! A message is `<|start|>assistant<|channel|>CHANNEL<|message|>TEXT<|end|>`, and the prompt ends
//! with the first one's `<|start|>assistant`. Reasoning goes to the channel `analysis`, calls and
//! remarks before them to `commentary`, and the answer to `final`.

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
/// The marker before the content type of a message.
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub const END: &str = "<|end|>";
/// The marker that ends a call, and the answer with it.
pub const CALL: &str = "<|call|>";
/// The marker that ends the final message, and the answer with it.
pub const RETURN: &str = "<|return|>";

/// The markers that end a message's text: its own end, or the next header.
pub const AFTER_TEXT: [&str; 5] = [END, CALL, RETURN, START, CHANNEL];
pub const MARKERS: [&str; 7] = [START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN];
/// The texts that the source of a Harmony template has.
pub const SIGNS: [&str; 2] = [CHANNEL, MESSAGE];

/// Returns whether a message with this header holds reasoning. A model sometimes names two
/// channels, and then means the last.
pub fn is_reasoning(header: &str) -> bool {
    let channel = header.rsplit_once(CHANNEL).map(|(_, channel)| channel.trim_start());
    channel.is_some_and(|channel| channel.starts_with("analysis"))
}
