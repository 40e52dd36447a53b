//! The parts of a split GGUF file, which are named `NAME-00001-of-00003.gguf` and so on. Only the
//! first has the model's metadata.

use std::path::{Path, PathBuf};

use despina_tensor::{Error, Result};

use super::{Metadata, gguf::MAX_ENTRIES, weight_file::invalid_file};

/// The limit on the number of parts. The largest published models have about fifty.
const MAX_PARTS: usize = 1024;

/// What a file's metadata says about its place among the parts. All is 0 if it says nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Part {
    /// The first part's index is 0.
    pub index: usize,
    pub count: usize,
    /// The number of tensors in all parts together.
    pub all_tensors: usize,
}

impl Part {
    pub fn read(metadata: &Metadata) -> Result<Self> {
        let number = |key: &str, limit: usize| match metadata.get(key)?.unwrap_or(0) {
            number if number <= limit => Ok(number),
            number => Err(Error::invalid(format!("'{key}' is {number}, and the limit is {limit}"))),
        };
        Ok(Self {
            index: number("split.no", MAX_PARTS)?,
            count: number("split.count", MAX_PARTS)?,
            all_tensors: number("split.tensors.count", MAX_ENTRIES as usize)?,
        })
    }

    pub fn require_first(self, path: &Path) -> Result<()> {
        let Self { index, count, .. } = self;
        if index == 0 || count <= 1 {
            return Ok(());
        }
        let problem = format!(
            "it is part {} of {count}; give the first part, whose name ends in {}",
            index + 1,
            ending(1, count)
        );
        Err(invalid_file(path, problem))
    }

    /// Returns the index and the path of each part after this first one. They must all exist.
    pub fn later_paths(self, first_path: &Path) -> Result<Vec<(usize, PathBuf)>> {
        let count = self.count;
        let name = first_path.file_name().unwrap_or_default().to_string_lossy();
        let Some(stem) = name.strip_suffix(&ending(1, count)) else {
            let problem = format!(
                "it is the first of {count} parts, which are found by their names; \
                 give it back its name, which ends in {}",
                ending(1, count)
            );
            return Err(invalid_file(first_path, problem));
        };
        let locate = |index: usize| {
            let number = index + 1;
            let path = first_path.with_file_name(format!("{stem}{}", ending(number, count)));
            if let Ok(false) = path.try_exists() {
                let problem =
                    format!("part {number} of {count} is missing; put all parts in one folder");
                return Err(invalid_file(&path, problem));
            }
            Ok((index, path))
        };
        (1..count).map(locate).collect()
    }

    /// Returns the error for a file that has the name of a later part, and is something else.
    pub fn foreign(self, index: usize, path: &Path) -> Error {
        let problem = format!(
            "it is not part {} of {} of the same model as the first part; download it again",
            index + 1,
            self.count
        );
        invalid_file(path, problem)
    }
}

/// Returns how the name of a part ends. The first part's `number` is 1.
fn ending(number: usize, count: usize) -> String {
    format!("-{number:05}-of-{count:05}.gguf")
}

/// Returns the names of all parts in order, given the name of any one. A name may begin with
/// folders. For a file that is not split, it returns the one name.
pub fn gguf_part_names(name: &str) -> Vec<String> {
    match split_name(name) {
        Some((stem, count)) => {
            (1..=count).map(|part| format!("{stem}{}", ending(part, count))).collect()
        }
        None => vec![name.to_owned()],
    }
}

/// Returns what the names of a file's parts begin with, and how many there are.
fn split_name(name: &str) -> Option<(&str, usize)> {
    let five_digits = |text: &str| {
        let is_valid = text.len() == 5 && text.bytes().all(|byte| byte.is_ascii_digit());
        text.parse::<usize>().ok().filter(|_| is_valid)
    };
    let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, part) = rest.rsplit_once('-')?;
    let count = five_digits(count).filter(|&count| count <= MAX_PARTS)?;
    (1..=count).contains(&five_digits(part)?).then_some((stem, count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_parts_or_tensors_are_refused() {
        for (key, limit) in [("split.count", 1024), ("split.tensors.count", 65_536)] {
            let read = |number: u32| Part::read(&Metadata::new([(key.to_owned(), number.into())]));
            assert!(read(limit).is_ok());
            let error = read(limit + 1).err().unwrap().to_string();
            assert!(error.contains(&format!("the limit is {limit}")), "{error}");
        }
    }

    #[test]
    fn any_part_names_all_parts() {
        let parts = ["Q4/a-of-b-00001-of-00002.gguf", "Q4/a-of-b-00002-of-00002.gguf"];
        for part in parts {
            assert_eq!(gguf_part_names(part), parts);
        }
        for name in ["a.gguf", "a-1-of-2.gguf", "a-00003-of-00002.gguf", "a-00001-of-99999.gguf"] {
            assert_eq!(gguf_part_names(name), [name]);
        }
    }
}
