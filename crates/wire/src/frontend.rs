//! Decodes a client's messages, borrowing from their bytes.

use albireo_types::{Error, Oid, Result, SqlState, text};
use smallvec::SmallVec;

/// PostgreSQL's limits: one for messages that carry users' data, and one for all others.
const MAX_LARGE_MESSAGE_BYTES: usize = (1 << 30) - 2;
pub(crate) const MAX_SMALL_MESSAGE_BYTES: usize = 10_000;

pub(crate) type List<T> = SmallVec<[T; 16]>;

#[derive(Debug, PartialEq)]
pub(crate) enum Target<'a> {
    Statement(&'a str),
    Portal(&'a str),
}

#[derive(Debug, PartialEq)]
pub(crate) struct Parse<'a> {
    pub statement: &'a str,
    pub sql: &'a str,
    pub types: List<Oid>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Bind<'a> {
    pub portal: &'a str,
    pub statement: &'a str,
    pub parameter_formats: List<i16>,
    pub parameters: List<Option<&'a [u8]>>,
    pub result_formats: List<i16>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Execute<'a> {
    pub portal: &'a str,
    /// 0 for all.
    pub max_rows: u64,
}

/// The type of a message, by its first byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Query,
    Parse,
    Bind,
    Describe,
    Execute,
    Close,
    Flush,
    Sync,
    FunctionCall,
    CopyData,
    CopyDone,
    CopyFail,
    Password,
    Terminate,
}

impl Request {
    pub fn from_byte(byte: u8) -> Result<Request> {
        Ok(match byte {
            b'Q' => Request::Query,
            b'P' => Request::Parse,
            b'B' => Request::Bind,
            b'D' => Request::Describe,
            b'E' => Request::Execute,
            b'C' => Request::Close,
            b'H' => Request::Flush,
            b'S' => Request::Sync,
            b'F' => Request::FunctionCall,
            b'd' => Request::CopyData,
            b'c' => Request::CopyDone,
            b'f' => Request::CopyFail,
            b'p' => Request::Password,
            b'X' => Request::Terminate,
            _ => return Err(violation(format!("invalid frontend message type {byte}"))),
        })
    }

    pub fn max_bytes(self) -> usize {
        use Request::*;
        match self {
            Query | Parse | Bind | FunctionCall | CopyData => MAX_LARGE_MESSAGE_BYTES,
            _ => MAX_SMALL_MESSAGE_BYTES,
        }
    }
}

pub(crate) fn violation(message: impl Into<String>) -> Error {
    Error::new(SqlState::PROTOCOL_VIOLATION, message)
}

/// The unread part of a message.
pub(crate) struct Body<'a>(pub &'a [u8]);

impl<'a> Body<'a> {
    /// Decodes all of `bytes` with `read`.
    pub fn decode<T>(bytes: &'a [u8], read: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let mut body = Body(bytes);
        let value = read(&mut body)?;
        if !body.0.is_empty() {
            return Err(violation("invalid message format"));
        }
        Ok(value)
    }

    pub fn bytes(&mut self, count: usize) -> Result<&'a [u8]> {
        let taken = self.0.split_off(..count);
        taken.ok_or_else(|| violation("insufficient data left in message"))
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        let bytes = self.bytes(N)?;
        Ok(std::array::from_fn(|i| bytes[i]))
    }

    fn int16(&mut self) -> Result<i16> {
        self.array().map(i16::from_be_bytes)
    }

    pub fn int32(&mut self) -> Result<i32> {
        self.array().map(i32::from_be_bytes)
    }

    pub fn string(&mut self) -> Result<&'a str> {
        let end =
            memchr::memchr(0, self.0).ok_or_else(|| violation("invalid string in message"))?;
        text::utf8(&self.bytes(end + 1)?[..end])
    }

    /// Bytes after their length, or `None` for a length of -1.
    pub fn value(&mut self) -> Result<Option<&'a [u8]>> {
        match self.int32()? {
            -1 => Ok(None),
            length => self
                .bytes(usize::try_from(length).unwrap_or(usize::MAX))
                .map(Some),
        }
    }

    fn list<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<List<T>> {
        let count = self.array().map(u16::from_be_bytes)?;
        let mut items = List::new();
        for _ in 0..count {
            items.push(item(self)?);
        }
        Ok(items)
    }

    pub fn parse(&mut self) -> Result<Parse<'a>> {
        Ok(Parse {
            statement: self.string()?,
            sql: self.string()?,
            types: self.list(|body| body.array().map(Oid::from_be_bytes))?,
        })
    }

    pub fn bind(&mut self) -> Result<Bind<'a>> {
        Ok(Bind {
            portal: self.string()?,
            statement: self.string()?,
            parameter_formats: self.list(Self::int16)?,
            parameters: self.list(Self::value)?,
            result_formats: self.list(Self::int16)?,
        })
    }

    pub fn execute(&mut self) -> Result<Execute<'a>> {
        Ok(Execute {
            portal: self.string()?,
            max_rows: u64::try_from(self.int32()?).unwrap_or(0),
        })
    }

    /// The body of Describe or Close.
    pub fn target(&mut self) -> Result<Target<'a>> {
        match self.array()? {
            [b'S'] => self.string().map(Target::Statement),
            [b'P'] => self.string().map(Target::Portal),
            [other] => Err(violation(format!("invalid message subtype {other}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use bytes::BytesMut;
    use pgwire::messages::{Message, extendedquery};
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn sample_bind() -> Vec<u8> {
        let parameters = vec![Some("42".into()), None, Some("".into())];
        let bind =
            extendedquery::Bind::new(None, Some("é".into()), vec![0], parameters, vec![1, 0]);
        let mut bytes = BytesMut::new();
        bind.encode_body(&mut bytes).unwrap();
        bytes.into()
    }

    #[test]
    fn decodes_what_pgwire_encodes() {
        let bytes = sample_bind();
        let expected = Bind {
            portal: "",
            statement: "é",
            parameter_formats: List::from_slice(&[0]),
            parameters: List::from_slice(&[Some(b"42"), None, Some(b"")]),
            result_formats: List::from_slice(&[1, 0]),
        };
        assert_eq!(Body::decode(&bytes, Body::bind), Ok(expected));
    }

    #[test]
    fn refuses_a_body_that_is_too_short_or_too_long() {
        let mut bytes = sample_bind();
        let whole = bytes.len();
        bytes.push(0);
        for length in (0..whole).chain([whole + 1]) {
            let error = Body::decode(&bytes[..length], Body::bind).unwrap_err();
            assert_eq!(error.state, SqlState::PROTOCOL_VIOLATION);
        }
    }

    #[test]
    fn mutated_bodies_decode_or_get_one_of_two_errors() {
        let mut random = StdRng::seed_from_u64(3);
        for _ in 0..20_000 {
            let mut bytes = sample_bind();
            for _ in 0..random.random_range(1..4) {
                let position = random.random_range(0..bytes.len());
                bytes[position] = [0, 0xff, b'S', random.random()][random.random_range(0..4)];
            }
            let errors = [
                Body::decode(&bytes, Body::bind).err(),
                Body::decode(&bytes, Body::parse).err(),
                Body::decode(&bytes, Body::execute).err(),
                Body::decode(&bytes, Body::target).err(),
            ];
            for error in errors.into_iter().flatten() {
                assert!(
                    ["08P01", "22021"].contains(&error.state.as_str()),
                    "{error:?}"
                );
            }
        }
    }
}
