//! Requests and replies as bytes. Both processes run the same build.

use std::fmt;
use std::io::Write;

use anyhow::{Context, Result};
use smallvec::SmallVec;

use super::pages::{Extent, shortage};
use crate::DType;
use crate::calls::Report;

/// A dense array in the arena.
#[derive(Debug, PartialEq)]
pub(super) struct Array {
    pub extent: Extent,
    pub offset: usize,
    pub dtype: DType,
    pub shape: SmallVec<[usize; 4]>,
}

#[derive(Debug, Default, PartialEq)]
pub(super) struct Request<'a> {
    pub recipe: &'a [u8],
    pub values: &'a [u8],
    /// The run's index; `None` outside any stream.
    pub run: Option<u64>,
    pub is_replay: bool,
    pub arg_count: usize,
    /// The arguments, then the outputs.
    pub arrays: SmallVec<[Array; 4]>,
}

/// An error from the child.
#[derive(Debug, PartialEq)]
pub struct Thrown {
    pub summary: String,
    /// Further text to print, such as a traceback.
    pub details: String,
    /// The exception in the handler's own format, from which the parent rebuilds it.
    pub payload: Vec<u8>,
}

impl fmt::Display for Thrown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.summary)
    }
}

impl std::error::Error for Thrown {}

impl Thrown {
    pub fn plain(error: &anyhow::Error) -> Thrown {
        Thrown { summary: format!("{error:#}"), details: String::new(), payload: Vec::new() }
    }

    pub(super) fn into_report(self) -> anyhow::Error {
        let (summary, details) = (self.summary.clone(), self.details.clone());
        Report { summary, details, error: self.into() }.into()
    }
}

fn put(message: &mut Vec<u8>, numbers: &[usize]) {
    message.extend(numbers.iter().flat_map(|number| number.to_ne_bytes()));
}

/// Appends bytes whose size the user chooses. Running out of memory is an error, not an abort.
pub fn append(message: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    message.try_reserve(bytes.len()).map_err(shortage(bytes.len()))?;
    message.extend_from_slice(bytes);
    Ok(())
}

/// Copies bytes whose size the user chooses, with the same care as [`append`].
pub fn to_vec(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut copy = Vec::new();
    append(&mut copy, bytes).map(|()| copy)
}

fn put_bytes(message: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    put(message, &[bytes.len()]);
    append(message, bytes)
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        self.0.split_off(..length).context("a message between the processes is cut short")
    }

    fn number(&mut self) -> Result<usize> {
        Ok(usize::from_ne_bytes(self.take(size_of::<usize>())?.try_into()?))
    }

    fn bytes(&mut self) -> Result<&'a [u8]> {
        self.number().and_then(|length| self.take(length))
    }

    fn text(&mut self) -> Result<&'a str> {
        Ok(str::from_utf8(self.bytes()?)?)
    }
}

impl<'a> Request<'a> {
    pub fn write(&self, message: &mut Vec<u8>) -> Result<()> {
        let run = self.run.map_or(0, |index| index as usize + 1);
        put(message, &[run, self.is_replay.into(), self.arg_count, self.arrays.len()]);
        for Array { extent, offset, dtype, shape } in &self.arrays {
            put(message, &[extent.start, extent.nbytes, *offset, shape.len()]);
            put(message, shape);
            let mut name = SmallVec::<[u8; 24]>::new();
            write!(name, "{dtype}").expect("a vector takes any bytes");
            put_bytes(message, &name)?;
        }
        put_bytes(message, self.values)?;
        // The recipe may be huge. It comes last, so that no later append reallocates it.
        append(message, self.recipe)
    }

    pub fn read(message: &'a [u8]) -> Result<Request<'a>> {
        let mut reader = Reader(message);
        let mut request = Request {
            run: (reader.number()? as u64).checked_sub(1),
            is_replay: reader.number()? != 0,
            arg_count: reader.number()?,
            ..Request::default()
        };
        for _ in 0..reader.number()? {
            request.arrays.push(Array {
                extent: Extent { start: reader.number()?, nbytes: reader.number()? },
                offset: reader.number()?,
                shape: (0..reader.number()?).map(|_| reader.number()).collect::<Result<_>>()?,
                dtype: DType::parse(reader.text()?)?,
            });
        }
        Ok(Request { values: reader.bytes()?, recipe: reader.0, ..request })
    }
}

pub(super) type Reply = Result<Vec<u8>, Thrown>;

pub(super) fn write_reply(reply: &Reply, message: &mut Vec<u8>) -> Result<()> {
    put(message, &[reply.is_err().into()]);
    if let Err(thrown) = reply {
        put_bytes(message, thrown.summary.as_bytes())?;
        put_bytes(message, thrown.details.as_bytes())?;
    }
    append(message, reply.as_ref().unwrap_or_else(|thrown| &thrown.payload))
}

pub(super) fn read_reply(message: &[u8]) -> Result<Reply> {
    let mut reader = Reader(message);
    if reader.number()? == 0 {
        return to_vec(reader.0).map(Ok);
    }
    let (summary, details) = (reader.text()?.into(), reader.text()?.into());
    Ok(Err(Thrown { summary, details, payload: to_vec(reader.0)? }))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn array(dtype: &str, shape: &[usize]) -> Array {
        let (extent, dtype) =
            (Extent { start: 1 << 40, nbytes: 4096 }, DType::parse(dtype).unwrap());
        Array { extent, offset: 64, dtype, shape: shape.into() }
    }

    fn written(request: &Request) -> Vec<u8> {
        let mut message = Vec::new();
        request.write(&mut message).unwrap();
        message
    }

    #[test]
    fn a_request_arrives_as_it_was_sent() {
        for (run, recipe) in [(None, &b""[..]), (Some(0), b"a\0b"), (Some(1 << 50), &[7; 999])] {
            let arrays = [array("bfloat16", &[]), array("V12", &[0, 3]), array("bool", &[1; 64])];
            let arrays = arrays.into_iter().collect();
            let request = Request {
                recipe,
                values: &recipe[recipe.len() / 2..],
                run,
                is_replay: run.is_some(),
                arg_count: 2,
                arrays,
            };
            assert_eq!(Request::read(&written(&request)).unwrap(), request);
        }
    }

    #[test]
    fn a_request_that_is_cut_short_is_refused() {
        let arrays = [array("int8", &[2, 3])].into_iter().collect();
        let message = written(&Request { arrays, ..Request::default() });
        assert!((0..message.len()).all(|length| Request::read(&message[..length]).is_err()));
    }

    #[test]
    fn an_empty_value_differs_from_an_empty_error() {
        let thrown = |text: &str| Thrown {
            summary: text.into(),
            details: text.repeat(2),
            payload: text.repeat(3).into(),
        };
        for reply in [Ok(vec![]), Ok(vec![0; 9]), Err(thrown("")), Err(thrown("é\0"))] {
            let mut message = Vec::new();
            write_reply(&reply, &mut message).unwrap();
            assert_eq!(read_reply(&message).unwrap(), reply);
        }
    }
}
