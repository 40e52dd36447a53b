//! The classification extension: the highest elements of each row, as `score:index[:label]`.

use std::{cmp::Ordering, io::Write};

use despina_tensor::{BufferMut, DataType, Error, Result, Shape, Tensor, strings};
use half::{bf16, f16};

/// The most classes in one output. Each becomes a string many times the size of its score.
const MAX_CLASSES: usize = 1_000_000;

pub(crate) fn supports(data_type: DataType) -> bool {
    !matches!(data_type, DataType::Bytes | DataType::Bool)
}

/// Returns a BYTES tensor with the `classes` highest elements of each row. A tensor that is not
/// `batched` counts as one row.
pub(crate) fn classify(
    tensor: &Tensor,
    batched: bool,
    classes: usize,
    labels: &[Vec<u8>],
) -> Result<Tensor> {
    let rows = if batched { tensor.shape().first().copied().unwrap_or(1) } else { 1 };
    let width = tensor.shape().element_count() / rows.max(1);
    let classes = classes.min(width);
    if rows * classes > MAX_CLASSES {
        return Err(Error::invalid(format!(
            "classification gives at most {MAX_CLASSES} classes in all, not {}; ask for fewer",
            rows * classes
        )));
    }
    let bytes = tensor.buffer().to_bytes();
    tensor.buffer().verify()?;
    let top = TopClasses { bytes: &bytes, width, classes, labels };
    let text = match tensor.data_type() {
        DataType::Uint8 => top.write(u8::from_le_bytes),
        DataType::Uint16 => top.write(u16::from_le_bytes),
        DataType::Uint32 => top.write(u32::from_le_bytes),
        DataType::Uint64 => top.write(u64::from_le_bytes),
        DataType::Int8 => top.write(i8::from_le_bytes),
        DataType::Int16 => top.write(i16::from_le_bytes),
        DataType::Int32 => top.write(i32::from_le_bytes),
        DataType::Int64 => top.write(i64::from_le_bytes),
        DataType::Fp16 => top.write(|bytes| f16::from_le_bytes(bytes).to_f32()),
        DataType::Bf16 => top.write(|bytes| bf16::from_le_bytes(bytes).to_f32()),
        DataType::Fp32 => top.write(f32::from_le_bytes),
        DataType::Fp64 => top.write(f64::from_le_bytes),
        other @ (DataType::Bytes | DataType::Bool) => {
            Err(Error::invalid(format!("classification needs numbers, not {other}")))
        }
    }?;
    let shape = Shape::new(batched.then_some(rows).into_iter().chain([classes]))?;
    Tensor::new(DataType::Bytes, shape, text.freeze())
}

/// A tensor's scores, and how many classes to take from each of its rows.
struct TopClasses<'a> {
    bytes: &'a [u8],
    /// The number of elements in a row.
    width: usize,
    classes: usize,
    labels: &'a [Vec<u8>],
}

impl TopClasses<'_> {
    /// Writes the classes of every row as BYTES elements. `read` decodes one score.
    fn write<T, const N: usize>(&self, read: impl Fn([u8; N]) -> T) -> Result<BufferMut>
    where
        T: PartialOrd + std::fmt::Display,
    {
        let mut buffer = BufferMut::with_capacity(0);
        let mut text = Vec::new();
        for row in self.bytes.as_chunks::<N>().0.chunks(self.width.max(1)) {
            let by_rank =
                |&a: &usize, &b: &usize| descending(&read(row[a]), &read(row[b])).then(a.cmp(&b));
            let mut order: Vec<usize> = (0..row.len()).collect();
            if self.classes < order.len() {
                order.select_nth_unstable_by(self.classes, by_rank);
                order.truncate(self.classes);
            }
            order.sort_unstable_by(by_rank);
            for index in order {
                text.clear();
                // Triton writes six decimals. An integer ignores the precision.
                let _ = write!(text, "{:.6}:{index}", read(row[index]));
                if let Some(label) = self.labels.get(index).filter(|label| !label.is_empty()) {
                    text.push(b':');
                    text.extend_from_slice(label);
                }
                strings::push(&mut buffer, &text)?;
            }
        }
        Ok(buffer)
    }
}

/// Compares in a total order that has the highest score first and NaN last.
fn descending<T: PartialOrd>(a: &T, b: &T) -> Ordering {
    let is_nan = |value: &T| value.partial_cmp(value).is_none();
    b.partial_cmp(a).unwrap_or_else(|| is_nan(a).cmp(&is_nan(b)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(data_type: DataType, bytes: Vec<u8>, classes: usize, expected: &[&str]) {
        let shape = Shape::new([bytes.len() / data_type.byte_size().unwrap()]).unwrap();
        let tensor = Tensor::new(data_type, shape, bytes).unwrap();
        let top = classify(&tensor, false, classes, &["ant".into()]).unwrap().buffer().to_bytes();
        let top: Vec<_> = strings::elements(&top).map(String::from_utf8_lossy).collect();
        assert_eq!(top, expected);
    }

    #[test]
    fn nan_ranks_last_and_ties_keep_their_order() {
        let scores = [1.5, f32::NAN, 2.0, 2.0].map(f32::to_le_bytes).concat();
        check(DataType::Fp32, scores, 9, &["2.000000:2", "2.000000:3", "1.500000:0:ant", "NaN:1"]);
    }

    #[test]
    fn integers_are_compared_and_written_exactly() {
        let scores = [i64::MAX - 1, i64::MAX].map(i64::to_le_bytes).concat();
        check(DataType::Int64, scores, 1, &["9223372036854775807:1"]);
    }

    #[test]
    fn an_empty_output_has_no_classes() {
        check(DataType::Fp16, vec![], 3, &[]);
    }
}
