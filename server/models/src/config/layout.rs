//! How a checkpoint names its weights, where that can only be told by looking at them.

use std::cell::RefCell;

use crate::files::{StoredTensor, Tensors};

/// A weight's name in a Hugging Face folder, and then its name in a GGUF file. Neither has the path
/// of the model or the layer in front of it.
pub type WeightName = [&'static str; 2];

/// The names in one checkpoint. It also collects those of the weights that text does not need.
pub struct WeightLayout<'a> {
    /// This is `None` while a config is checked before its weights are downloaded.
    tensors: Option<&'a Tensors>,
    /// The module that holds a folder's embeddings and layers, or `None` in a GGUF file.
    text_module: Option<&'a str>,
    discarded_prefixes: RefCell<Vec<String>>,
}

impl<'a> WeightLayout<'a> {
    pub fn of_folder(tensors: Option<&'a Tensors>) -> Self {
        let wrapped = tensors.and_then(|tensors| tensors.names().find_map(wrapped_text_module));
        let text_module = Some(wrapped.unwrap_or("model"));
        Self { tensors, text_module, discarded_prefixes: RefCell::default() }
    }

    pub fn of_gguf(tensors: &'a Tensors) -> Self {
        Self { tensors: Some(tensors), text_module: None, discarded_prefixes: RefCell::default() }
    }

    pub fn is_gguf(&self) -> bool {
        self.text_module.is_none()
    }

    /// Returns the whole name of a weight that is outside the layers.
    pub fn name(&self, [hugging_face, gguf]: WeightName) -> String {
        match self.text_module {
            Some(module) => format!("{module}.{hugging_face}"),
            None => gguf.to_owned(),
        }
    }

    /// Returns the whole name of a weight in layer number `layer`.
    pub fn name_in(&self, layer: usize, [hugging_face, gguf]: WeightName) -> String {
        match self.text_module {
            Some(module) => format!("{module}.layers.{layer}.{hugging_face}"),
            None => format!("blk.{layer}.{gguf}"),
        }
    }

    /// Returns the name of the output head, which is outside the text module.
    pub fn head_name(&self) -> &'static str {
        if self.is_gguf() {
            "output"
        } else if self.has("language_model.lm_head.weight") {
            "language_model.lm_head"
        } else {
            "lm_head"
        }
    }

    pub fn find(&self, name: &str) -> Option<&'a StoredTensor> {
        self.tensors?.find(name)
    }

    /// Returns whether the files hold a tensor with this whole name.
    pub fn has(&self, name: &str) -> bool {
        self.tensors.is_some_and(|tensors| tensors.contains(name))
    }

    /// Returns whether a layer has a module with a tensor `weight`.
    pub fn has_module(&self, layer: usize, module: WeightName) -> bool {
        self.has(&format!("{}.weight", self.name_in(layer, module)))
    }

    /// Notes that the tensors under `module` play no part in generating text.
    pub fn discard(&self, module: &str) {
        self.discarded_prefixes.borrow_mut().push(format!("{module}."));
    }

    pub fn discard_layer(&self, layer: usize) {
        self.discarded_prefixes.borrow_mut().push(self.name_in(layer, ["", ""]));
    }

    /// Returns how the name of each discarded tensor begins.
    pub fn discarded_prefixes(&self) -> Vec<String> {
        self.discarded_prefixes.take()
    }
}

/// Returns the text model's module, if `name` is in its first layer and a multimodal model wraps it.
/// Versions of `transformers` have saved `language_model.model` and `model.language_model`.
fn wrapped_text_module(name: &str) -> Option<&str> {
    let (module, _) = name.split_once(".layers.0.")?;
    let is_text = module.split('.').all(|part| part == "model" || part == "language_model");
    (is_text && module.contains("language_model")).then_some(module)
}
