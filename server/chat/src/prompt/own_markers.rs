//! Lets text that we write into a message hold control tokens, which no text of the caller's may.
//!
//! Each marker goes into the message as a stand-in: a random number that no caller can guess, and that
//! neither the template nor the escaper changes. The marker takes its place in the rendered prompt.

/// The markers that one request's messages may hold.
#[derive(Default)]
pub struct OwnMarkers {
    prefix: String,
    markers: Vec<&'static str>,
}

impl OwnMarkers {
    pub fn new(markers: Vec<&'static str>) -> Self {
        Self { prefix: fastrand::u64(10u64.pow(18)..).to_string(), markers }
    }

    /// Returns the text that stands for a marker in a message.
    pub fn stand_in(&self, marker: &str) -> String {
        match self.markers.iter().position(|known| *known == marker) {
            Some(index) => format!("{}{index:02}", self.prefix),
            None => marker.to_owned(),
        }
    }

    /// Replaces each stand-in in a rendered prompt with its marker.
    pub fn reveal(&self, mut prompt: String) -> String {
        if !self.markers.is_empty() && prompt.contains(&self.prefix) {
            for marker in &self.markers {
                prompt = prompt.replace(&self.stand_in(marker), marker);
            }
        }
        prompt
    }
}
