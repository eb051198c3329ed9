//! Functions on `bytea`: cutting, digests and encodings.

use std::borrow::Cow;
use std::fmt::Write;

use albireo_types::{Error, Result, SqlState, Type, text};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use md5::Md5;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};

use super::text::{overlay_extent, substring_extent};
use super::{check_size, invalid_parameter};
use crate::function::Call;
use crate::registry::Registry;
use crate::registry::native::{Bytea, Int4, Int8, Text};

/// The bytes that make one line of base64, as in MIME.
const BASE64_LINE_BYTES: usize = 57;

pub fn register(registry: &mut Registry) {
    for name in ["length", "octet_length"] {
        registry.add::<Bytea, Int4>(name, |_, bytes| bytes.len() as i32);
    }
    registry.add::<Bytea, Result<Int4>>("bit_length", |_, bytes| {
        i32::try_from(bytes.len() * 8).map_err(|_| Error::out_of_range("integer"))
    });
    registry.add::<Bytea, Int8>("bit_count", |_, bytes| {
        bytes.iter().map(|byte| i64::from(byte.count_ones())).sum()
    });
    registry.add::<(Bytea, Bytea), Result<Bytea>>("||", |_, (left, right)| join(&[left, right]));
    registry.add::<(Bytea, Bytea), Int4>("position", |_, (bytes, wanted)| {
        memchr::memmem::find(bytes, wanted).map_or(0, |at| at as i32 + 1)
    });
    for name in ["substring", "substr"] {
        registry.add::<(Bytea, Int4), Bytea>(name, |_, (bytes, start)| {
            skip(bytes, start.max(1) as usize - 1).into()
        });
        registry.add::<(Bytea, Int4, Int4), Result<Bytea>>(name, |_, (bytes, start, count)| {
            let (skipped, taken) = substring_extent(start, count)?;
            Ok(take(skip(bytes, skipped), taken).into())
        });
    }
    registry.add::<(Bytea, Bytea, Int4), Result<Bytea>>("overlay", |_, (bytes, new, start)| {
        overlay(bytes, new, start, new.len() as i32)
    });
    registry.add::<(Bytea, Bytea, Int4, Int4), Result<Bytea>>(
        "overlay",
        |_, (bytes, new, start, count)| overlay(bytes, new, start, count),
    );
    registry.add::<(Bytea, Bytea), Bytea>("ltrim", |_, (bytes, set)| trim_start(bytes, set).into());
    registry.add::<(Bytea, Bytea), Bytea>("rtrim", |_, (bytes, set)| trim_end(bytes, set).into());
    registry.add::<(Bytea, Bytea), Bytea>("btrim", |_, (bytes, set)| {
        trim_end(trim_start(bytes, set), set).into()
    });
    registry.add::<Bytea, Bytea>("reverse", |_, bytes| bytes.iter().rev().copied().collect());
    registry.add::<(Bytea, Int4), Result<Int4>>("get_byte", |_, (bytes, index)| {
        Ok(bytes[checked_index(bytes.len(), index.into())?].into())
    });
    registry.add::<(Bytea, Int4, Int4), Result<Bytea>>("set_byte", |_, (bytes, index, byte)| {
        let mut changed = bytes.to_vec();
        changed[checked_index(bytes.len(), index.into())?] = byte as u8;
        Ok(changed.into())
    });
    registry.add::<(Bytea, Int8), Result<Int4>>("get_bit", |_, (bytes, index)| {
        let index = checked_index(bytes.len() * 8, index)?;
        Ok(i32::from((bytes[index / 8] >> (index % 8)) & 1))
    });
    registry.add::<(Bytea, Int8, Int4), Result<Bytea>>("set_bit", |_, (bytes, index, bit)| {
        let index = checked_index(bytes.len() * 8, index)?;
        let mut changed = bytes.to_vec();
        match bit {
            0 => changed[index / 8] &= !(1 << (index % 8)),
            1 => changed[index / 8] |= 1 << (index % 8),
            _ => return Err(invalid_parameter("new bit must be 0 or 1")),
        }
        Ok(changed.into())
    });

    registry.add::<Text, Text>("md5", |_, text| hex::encode(Md5::digest(text)).into());
    registry.add::<Bytea, Text>("md5", |_, bytes| hex::encode(Md5::digest(bytes)).into());
    registry.add::<Bytea, Bytea>("sha224", |_, bytes| Sha224::digest(bytes).to_vec().into());
    registry.add::<Bytea, Bytea>("sha256", |_, bytes| Sha256::digest(bytes).to_vec().into());
    registry.add::<Bytea, Bytea>("sha384", |_, bytes| Sha384::digest(bytes).to_vec().into());
    registry.add::<Bytea, Bytea>("sha512", |_, bytes| Sha512::digest(bytes).to_vec().into());

    registry.add::<(Bytea, Text), Result<Text>>("encode", |_, (bytes, format)| {
        encode(bytes, format).map(Cow::from)
    });
    registry.add::<(Text, Text), Result<Bytea>>("decode", |call, (text, format)| {
        decode(call, text, format).map(Cow::from)
    });
    registry.add::<(Text, Text), Result<Bytea>>("convert_to", |_, (text, encoding)| {
        require_utf8(encoding).map(|()| text.as_bytes().into())
    });
    registry.add::<(Bytea, Text), Result<Text>>("convert_from", |_, (bytes, encoding)| {
        require_utf8(encoding)?;
        text::utf8(bytes).map(Cow::from)
    });
}

fn take(bytes: &[u8], count: usize) -> &[u8] {
    &bytes[..count.min(bytes.len())]
}

fn skip(bytes: &[u8], count: usize) -> &[u8] {
    &bytes[count.min(bytes.len())..]
}

fn trim_start<'a>(bytes: &'a [u8], set: &[u8]) -> &'a [u8] {
    &bytes[bytes.iter().take_while(|byte| set.contains(byte)).count()..]
}

fn trim_end<'a>(bytes: &'a [u8], set: &[u8]) -> &'a [u8] {
    let trimmed = bytes.iter().rev().take_while(|byte| set.contains(byte));
    &bytes[..bytes.len() - trimmed.count()]
}

fn join(parts: &[&[u8]]) -> Result<Cow<'static, [u8]>> {
    check_size(parts.iter().map(|part| part.len()).sum())?;
    Ok(parts.concat().into())
}

fn overlay(bytes: &[u8], new: &[u8], start: i32, count: i32) -> Result<Cow<'static, [u8]>> {
    let (kept, skipped) = overlay_extent(start, count)?;
    join(&[take(bytes, kept), new, skip(bytes, skipped)])
}

fn checked_index(length: usize, index: i64) -> Result<usize> {
    let valid = usize::try_from(index).ok().filter(|&index| index < length);
    valid.ok_or_else(|| {
        let last = length as i64 - 1;
        let message = format!("index {index} out of valid range, 0..{last}");
        Error::new(SqlState::ARRAY_SUBSCRIPT_ERROR, message)
    })
}

fn require_utf8(encoding: &str) -> Result<()> {
    match encoding.to_ascii_lowercase().as_str() {
        "utf8" | "utf-8" | "unicode" => Ok(()),
        _ => Err(Error::unsupported(format!("encoding \"{encoding}\""))),
    }
}

fn unknown_format(format: &str) -> Error {
    invalid_parameter(format!("unrecognized encoding: \"{format}\""))
}

fn encode(bytes: &[u8], format: &str) -> Result<String> {
    let mut text = String::new();
    match format.to_ascii_lowercase().as_str() {
        "hex" => {
            check_size(bytes.len() * 2)?;
            text = hex::encode(bytes);
        }
        "base64" => {
            for line in bytes.chunks(BASE64_LINE_BYTES) {
                STANDARD.encode_string(line, &mut text);
                if line.len() == BASE64_LINE_BYTES {
                    text.push('\n');
                }
                check_size(text.len())?;
            }
        }
        "escape" => {
            for &byte in bytes {
                match byte {
                    0 | 0x80.. => write!(text, "\\{byte:03o}").map_err(Error::internal)?,
                    b'\\' => text.push_str("\\\\"),
                    _ => text.push(byte.into()),
                }
                check_size(text.len())?;
            }
        }
        _ => return Err(unknown_format(format)),
    }
    Ok(text)
}

fn decode(call: &Call, encoded: &str, format: &str) -> Result<Vec<u8>> {
    let parse = |literal: &str| {
        let value = text::parse(literal, Type::BYTEA, call.format())?;
        Ok(value.as_bytes().unwrap_or_default().to_vec())
    };
    match format.to_ascii_lowercase().as_str() {
        "hex" => parse(&format!("\\x{encoded}")),
        "escape" if encoded.starts_with("\\x") => Err(Error::new(
            SqlState::INVALID_TEXT_REPRESENTATION,
            "invalid input syntax for type bytea",
        )),
        "escape" => parse(encoded),
        "base64" => {
            let lenient = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
            GeneralPurpose::new(&base64::alphabet::STANDARD, lenient)
                .decode(encoded.replace([' ', '\t', '\n', '\r'], ""))
                .map_err(|_| invalid_parameter("invalid base64 sequence"))
        }
        _ => Err(unknown_format(format)),
    }
}
