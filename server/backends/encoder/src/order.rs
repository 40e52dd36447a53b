//! One request's inputs, read from its tensors and parameters.

use despina_core::{Request, spelling};
use despina_tensor::{Error, strings};
use despina_text::{
    Encoding, Fault, Fields,
    encoding::{Input, Reader},
};

/// How many texts a request has, as far as its shapes tell.
pub fn count(request: &Request) -> usize {
    let counted = request.inputs.iter().filter(|input| !input.name.ends_with("_ids"));
    counted.map(|input| input.tensor.shape().element_count()).max().unwrap_or(1)
}

pub fn read(request: Request, encoding: &Encoding) -> Result<Vec<Input>, Fault> {
    let count = count(&request);
    let parameters =
        request.parameters.into_iter().map(|(key, value)| (key.to_string(), value.into()));
    let mut fields = Fields::new(parameters.collect(), true);
    let reader = encoding.reader(despina_text::encoding::truncation(&mut fields)?)?;
    if let Some(key) = fields.unknown().next() {
        let advice = spelling::advice(key, fields.known());
        return Err(Fault::new(key, format_args!("is no option of an encoder; {advice}")));
    }
    let bytes = |name: &str| {
        let found = request.inputs.iter().find(|input| input.name == name);
        found.map(|input| input.tensor.buffer().to_bytes())
    };
    match [bytes("text_input"), bytes("text_pair"), bytes("input_ids"), bytes("input_lengths"), bytes("token_type_ids")] {
        [Some(firsts), seconds, None, None, None] => {
            Encoding::check_count("text_input", count)?;
            texts(&reader, &firsts, seconds.as_deref(), count)
        }
        [None, None, Some(ids), lengths, types] => {
            Encoding::check_count("input_lengths", count)?;
            packed(&reader, &ids, lengths.as_deref(), types.as_deref())
        }
        _ => Err(Error::invalid(
            "the request must have either 'text_input', perhaps with 'text_pair', or 'input_ids', perhaps with 'input_lengths' and 'token_type_ids'",
        ).into()),
    }
}

/// One first text may go with any number of second ones, as a query does with its documents.
fn texts(
    reader: &Reader<'_>,
    firsts: &[u8],
    seconds: Option<&[u8]>,
    count: usize,
) -> Result<Vec<Input>, Fault> {
    let words = |name: &str, at: usize, bytes: &[u8]| {
        let field = format!("{name}[{at}]");
        let text = str::from_utf8(bytes)
            .map_err(|error| Fault::new(&field, format_args!("must be UTF-8: {error}")))?;
        reader.words(&field, text, name == "text_input").map(|words| (field, words))
    };
    let (firsts, seconds) = (
        Vec::from_iter(strings::elements(firsts)),
        seconds.map(|all| Vec::from_iter(strings::elements(all))),
    );
    if let Some(seconds) =
        seconds.as_ref().filter(|it| it.len() != count || ![1, count].contains(&firsts.len()))
    {
        let problem = format_args!(
            "has {} texts, so 'text_input' must have 1 or as many, not {}",
            seconds.len(),
            firsts.len()
        );
        return Err(Fault::new("text_pair", problem));
    }
    let (mut inputs, mut first) = (Vec::new(), words("text_input", 0, firsts[0])?);
    for at in 0..count {
        if let Some(text) = firsts.get(at).filter(|_| at > 0) {
            first = words("text_input", at, text)?;
        }
        inputs.push(
            match seconds.as_ref().map(|all| words("text_pair", at, all[at])).transpose()? {
                Some((field, second)) => reader.input(&field, &[&first.1, &second])?,
                None => reader.input(&first.0, &[&first.1])?,
            },
        );
    }
    Ok(inputs)
}

/// The texts lie end to end.
fn packed(
    reader: &Reader<'_>,
    ids: &[u8],
    lengths: Option<&[u8]>,
    types: Option<&[u8]>,
) -> Result<Vec<Input>, Fault> {
    let numbers = |name: &str, bytes: &[u8], most: i32| {
        let number = |&word| match i32::from_le_bytes(word) {
            number @ 0.. if number <= most => Ok(number as u32),
            number => {
                Err(Fault::mismatch(name, format_args!("numbers from 0 to {most}"), &number.into()))
            }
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
            return Err(Fault::new(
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
