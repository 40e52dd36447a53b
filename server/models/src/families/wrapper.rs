//! Multimodal checkpoints, of which we serve the text model and leave out the rest.

use despina_tensor::Result;
use serde_json::{Map, Value};

use super::{family::Family, find_by_type};
use crate::{
    Metadata, ModelSpec,
    config::{WeightLayout, screen::screen},
};

/// A class that wraps a text model, whose settings are under `text_config`.
pub struct Wrapper {
    pub model_type: &'static str,
    pub class: &'static str,
    pub text_family: &'static Family,
    /// Whether `model_type` in `text_config` may name another family.
    pub takes_any_family: bool,
    /// The default of the outer `tie_word_embeddings`.
    pub tie_word_embeddings: bool,
    /// Whether the class applies its text model's `final_logit_softcapping`.
    pub caps_logits: bool,
    /// The modules that only read images or sound.
    pub towers: &'static [&'static str],
    /// The outer keys that bear only on the towers, besides `vision_config` and `audio_config`.
    pub tower_keys: &'static [&'static str],
}

impl Wrapper {
    pub fn spec_from_config(&self, keys: &Metadata, layout: &WeightLayout) -> Result<ModelSpec> {
        screen(keys, None)?;
        keys.ignore(|key| key == "vision_config" || key == "audio_config");
        keys.ignore(|key| self.tower_keys.contains(&key));
        for tower in self.towers {
            layout.discard(tower);
            layout.discard(&format!("model.{tower}"));
        }

        let text_keys = Metadata::new(keys.require::<Map<String, Value>>("text_config")?);
        let family = match text_keys.get::<String>("model_type")? {
            Some(model_type) if self.takes_any_family => find_by_type(&model_type)?,
            _ => self.text_family,
        };
        let mut spec = family.spec_from_config(text_keys, layout)?;
        spec.model_type = self.model_type;
        spec.logits_cap = spec.logits_cap.filter(|_| self.caps_logits);
        // Checkpoints state this at either level. A stored head that differs is used in any case.
        spec.tie_word_embeddings |=
            keys.get("tie_word_embeddings")?.unwrap_or(self.tie_word_embeddings);
        spec.unknown_keys.extend(keys.unread());
        Ok(spec)
    }
}
