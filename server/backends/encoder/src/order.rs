//! One request's inputs, read from its tensors and parameters.

use bytes::Bytes;
use despina_core::{Request, sequence::Sequence, spelling};
use despina_tensor::{Error, Result, strings};
use despina_text::mismatch;
use despina_text::{
    Encoding, Fields,
    encoding::{Input, Reader, Words},
};

/// A request whose texts are tokenised one at a time, so that others can have turns in between.
pub struct Reading<'a> {
    reader: Reader<'a>,
    /// One first text may go with any number of second ones, as a query does with its documents.
    firsts: Vec<Bytes>,
    seconds: Vec<Bytes>,
    /// The latest of the first texts, with the name of its field.
    first: Option<(String, Words)>,
    pub inputs: Vec<Input>,
}

/// How many texts a request has, as far as its shapes tell.
pub fn count(request: &Request) -> usize {
    let counted = request.inputs.iter().filter(|input| !input.name.ends_with("_ids"));
    counted.map(|input| input.tensor.shape().element_count()).max().unwrap_or(1)
}

/// Checks all but the texts.
pub fn begin(request: Request, encoding: &Encoding) -> Result<Reading<'_>> {
    let count = count(&request);
    // Those of a sequence are the protocol's own, and mean nothing to a model that keeps no state.
    let parameters = (request.parameters.into_iter())
        .filter(|(key, _)| !Sequence::PARAMETERS.contains(&key.as_str()))
        .map(|(key, value)| (key.to_string(), value.into()));
    let mut fields = Fields::new(parameters.collect(), true);
    // An ensemble gives all its parameters to each step, so one that we cannot use is another's.
    let truncation = match despina_text::encoding::truncation(&mut fields) {
        Err(_) if request.is_step => None,
        outcome => outcome?,
    };
    let reader = encoding.reader(truncation)?;
    if let Some(key) = fields.unknown().next().filter(|_| !request.is_step) {
        let advice = spelling::advice(key, fields.known());
        return Err(Error::invalid_field(
            key,
            format_args!("is no option of an encoder; {advice}"),
        ));
    }
    let bytes = |name: &str| {
        let found = request.inputs.iter().find(|input| input.name == name);
        found.map(|input| input.tensor.buffer().to_bytes())
    };
    match [
        bytes("text_input"),
        bytes("text_pair"),
        bytes("input_ids"),
        bytes("input_lengths"),
        bytes("token_type_ids"),
    ] {
        [Some(firsts), seconds, None, None, None] => {
            Encoding::check_count("text_input", count)?;
            Reading::of_texts(reader, &firsts, seconds.as_ref())
        }
        [None, None, Some(ids), lengths, types] => {
            Encoding::check_count("input_lengths", count)?;
            let inputs = packed(&reader, &ids, lengths.as_deref(), types.as_deref())?;
            Ok(Reading { reader, firsts: Vec::new(), seconds: Vec::new(), first: None, inputs })
        }
        _ => Err(Error::invalid(
            "the request must have either 'text_input', perhaps with 'text_pair', or 'input_ids', perhaps with 'input_lengths' and 'token_type_ids'",
        )),
    }
}

impl<'a> Reading<'a> {
    fn of_texts(reader: Reader<'a>, firsts: &Bytes, seconds: Option<&Bytes>) -> Result<Self> {
        let split =
            |all: &Bytes| Vec::from_iter(strings::elements(all).map(|text| all.slice_ref(text)));
        let firsts = split(firsts);
        let seconds = seconds.map(split);
        let count = seconds.as_ref().map_or(firsts.len(), Vec::len);
        if count == 0 || ![1, count].contains(&firsts.len()) {
            let problem = format_args!(
                "has {count} texts, so 'text_input' must have 1 or as many, not {}",
                firsts.len()
            );
            return Err(Error::invalid_field("text_pair", problem));
        }
        let seconds = seconds.unwrap_or_default();
        Ok(Self { reader, firsts, seconds, first: None, inputs: Vec::new() })
    }

    /// The size of the texts of the next input, or `None` once all have been read.
    pub fn next_bytes(&self) -> Option<usize> {
        let texts = [&self.firsts, &self.seconds].map(|texts| texts.get(self.inputs.len()));
        texts.into_iter().flatten().map(Bytes::len).reduce(|first, second| first + second)
    }

    pub fn read_next(&mut self) -> Result<()> {
        let at = self.inputs.len();
        let words = |name: &str, bytes: &[u8]| {
            let field = format!("{name}[{at}]");
            let text = str::from_utf8(bytes).map_err(|error| {
                Error::invalid_field(&field, format_args!("must be UTF-8: {error}"))
            })?;
            self.reader.words(&field, text, name == "text_input").map(|words| (field, words))
        };
        if let Some(text) = self.firsts.get(at) {
            self.first = Some(words("text_input", text)?);
        }
        let (field, first) = self.first.as_ref().expect("there is at least one first text");
        let input = match self.seconds.get(at).map(|text| words("text_pair", text)).transpose()? {
            Some((field, second)) => self.reader.input(&field, &[first, &second])?,
            None => self.reader.input(field, &[first])?,
        };
        self.inputs.push(input);
        Ok(())
    }
}

/// The texts lie end to end.
fn packed(
    reader: &Reader<'_>,
    ids: &[u8],
    lengths: Option<&[u8]>,
    types: Option<&[u8]>,
) -> Result<Vec<Input>> {
    let numbers = |name: &str, bytes: &[u8], most: i32| {
        let number = |&word| match i32::from_le_bytes(word) {
            number @ 0.. if number <= most => Ok(number as u32),
            number => Err(mismatch(name, format_args!("numbers from 0 to {most}"), &number.into())),
        };
        bytes.as_chunks().0.iter().map(number).collect::<Result<Vec<_>, _>>()
    };
    let ids = numbers("input_ids", ids, i32::MAX)?;
    let lengths = lengths
        .map_or(Ok(vec![ids.len() as u32]), |all| numbers("input_lengths", all, i32::MAX))?;
    let types = types.map_or(Ok(vec![0; ids.len()]), |all| numbers("token_type_ids", all, 1))?;
    let total: usize = lengths.iter().map(|&length| length as usize).sum();
    for (name, count) in [("input_lengths", total), ("token_type_ids", types.len())] {
        if count != ids.len() {
            return Err(Error::invalid_field(
                name,
                format_args!("is for {count} tokens, but 'input_ids' has {}", ids.len()),
            ));
        }
    }
    let mut end = 0;
    let input = |(at, &length): (usize, &u32)| {
        let range = end..end + length as usize;
        end = range.end;
        let types = types[range.clone()].iter().map(|&kind| kind as u8).collect();
        reader.ids(&format!("input_ids[{at}]"), Input { tokens: ids[range].to_vec(), types })
    };
    lengths.iter().enumerate().map(input).collect()
}
