//! Tells from their names which GGUF files hold a model, and which model has a given type.

use despina_base::spelling;
use despina_models::files::gguf_part_names;
use despina_tensor::{Error, Quoted, Result};

/// The beginnings of the names of files that are published beside a model: its heads for draft tokens,
/// and the importance matrix that it was quantised with.
const COMPANION_PREFIXES: [&str; 5] = ["mtp-", "eagle3-", "dflash-", "dspark-", "imatrix"];

/// Returns whether a file holds a model or a part of one. A model's companions do not, and neither
/// does an `mmproj` file, which holds its vision tower.
pub fn is_model_file(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    let is_companion = COMPANION_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    path.ends_with(".gguf") && !name.contains("mmproj") && !is_companion
}

/// Picks the model of a type such as `Q4_K_M` among a repository's files, and returns the paths of
/// its parts. Of several such models, the one with the shortest name wins.
pub fn pick(mut paths: Vec<String>, gguf_type: &str) -> Result<Vec<String>> {
    paths.retain(|path| is_model_file(path) && gguf_part_names(path).first() == Some(path));
    let wanted = gguf_type.to_lowercase();
    let wanted = wanted.trim_end_matches(".gguf");
    let of_type = paths.iter().filter(|path| has_type(&path.to_lowercase(), wanted));
    if let Some(first_part) = of_type.min_by_key(|path| (model_name(path).len(), *path)) {
        return Ok(gguf_part_names(first_part));
    }
    let files = spelling::list(paths.iter().map(String::as_str));
    Err(Error::invalid(format!(
        "no GGUF file there ends in {}; they are {files}",
        Quoted(gguf_type)
    )))
}

/// Returns whether a model's name ends in the type, as `model-q4_k_m.gguf` does, or whether the model
/// is in a folder that is named for the type.
fn has_type(first_part: &str, gguf_type: &str) -> bool {
    let ends_in_type = |name: &str| {
        let start = name.strip_suffix(gguf_type);
        start.is_some_and(|start| start.is_empty() || start.ends_with(['-', '.', '_', '/']))
    };
    ends_in_type(model_name(first_part))
        || ends_in_type(first_part.trim_end_matches(".gguf"))
        || first_part.rsplit('/').nth(1) == Some(gguf_type)
}

/// Returns the path of a model's first file without its extension and the number of its part.
fn model_name(first_part: &str) -> &str {
    let stem = first_part.trim_end_matches(".gguf");
    stem.rsplit_once("-00001-of-").map_or(stem, |(name, _)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILES: [&str; 12] = [
        "BF16/m-BF16-00001-of-00002.gguf",
        "BF16/m-BF16-00002-of-00002.gguf",
        "Q8_0/m-00001-of-00002.gguf",
        "Q8_0/m-00002-of-00002.gguf",
        "MTP/mtp-m-Q6_K.gguf",
        "m-IQ4_XS.gguf",
        "m-Q4_K_M.gguf",
        "m-UD-Q4_K_M.gguf",
        "m-mmproj-F16.gguf",
        "m-mxfp4.gguf",
        "mmproj-BF16.gguf",
        "README.md",
    ];

    #[track_caller]
    fn check(gguf_type: &str, expected: &[&str]) {
        let picked = pick(FILES.map(str::to_owned).into(), gguf_type);
        assert_eq!(picked.unwrap_or_default(), expected);
    }

    #[test]
    fn a_type_picks_all_parts_of_one_model() {
        check("bf16", &FILES[..2]);
        check("m-BF16-00001-of-00002.gguf", &FILES[..2]);
        check("Q8_0", &FILES[2..4]);
        check("Q4_K_M", &["m-Q4_K_M.gguf"]);
        check("UD-Q4_K_M", &["m-UD-Q4_K_M.gguf"]);
        check("MXFP4", &["m-mxfp4.gguf"]);
    }

    #[test]
    fn a_type_picks_no_companion_and_no_longer_type() {
        for gguf_type in ["F16", "Q6_K", "Q4_XS"] {
            check(gguf_type, &[]);
        }
    }
}
