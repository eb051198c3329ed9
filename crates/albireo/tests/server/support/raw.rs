//! A client that sends any bytes, and shows each reply as a short line of text.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::{Buf, BufMut};
use pgwire::api::auth::sasl::scram::gen_salted_password;
use sha2::{Digest, Sha256};

use super::{Node, PASSWORD, PATIENCE};

pub const VERSION_3_0: i32 = 3 << 16;

pub struct RawClient {
    pub stream: TcpStream,
    /// The process id and secret of BackendKeyData.
    pub cancel_key: Vec<u8>,
}

impl RawClient {
    /// Connects without sending anything.
    pub fn open(node: &Node) -> RawClient {
        let stream = TcpStream::connect(("127.0.0.1", node.port())).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.set_nodelay(true).unwrap();
        RawClient {
            stream,
            cancel_key: Vec::new(),
        }
    }

    pub fn connect(node: &Node) -> RawClient {
        let mut client = RawClient::open(node);
        client.send(&[greeting(VERSION_3_0, &[])]);
        assert_eq!(client.authenticate().last().unwrap(), "Ready I");
        client
    }

    /// Answers the request for a password, and returns the replies that follow.
    pub fn authenticate(&mut self) -> Vec<String> {
        assert_eq!(
            self.receive().unwrap(),
            (b'R', b"\0\0\0\x0aSCRAM-SHA-256\0\0".to_vec())
        );
        let first = "n=,r=nonce";
        let length = (first.len() as i32 + 3).to_be_bytes();
        self.send(&[message(
            b'p',
            &[b"SCRAM-SHA-256\0", &length, b"n,,", first.as_bytes()],
        )]);
        let challenge = String::from_utf8(self.receive().unwrap().1.split_off(4)).unwrap();
        self.send(&[message(b'p', &[scram_answer(first, &challenge).as_bytes()])]);
        assert_eq!(self.receive().unwrap().1[..6], *b"\0\0\0\x0cv=");
        self.replies()
    }

    /// Sends the messages in one write.
    pub fn send(&mut self, messages: &[Vec<u8>]) {
        self.stream.write_all(&messages.concat()).unwrap();
    }

    /// Sends the messages, and returns the replies up to ReadyForQuery.
    pub fn ask(&mut self, messages: &[Vec<u8>]) -> Vec<String> {
        self.send(messages);
        self.replies()
    }

    pub fn query(&mut self, sql: &str) -> Vec<String> {
        self.ask(&[query(sql)])
    }

    /// The replies up to ReadyForQuery or the end of the connection.
    pub fn replies(&mut self) -> Vec<String> {
        let mut replies = vec![self.reply()];
        while replies
            .last()
            .is_some_and(|last| !last.starts_with("Ready") && last != "Closed")
        {
            replies.push(self.reply());
        }
        replies
    }

    pub fn reply(&mut self) -> String {
        match self.receive() {
            None => "Closed".to_owned(),
            Some((b'K', body)) => {
                self.cancel_key = body;
                "Key".to_owned()
            }
            Some((kind, body)) => describe(kind, &body),
        }
    }

    fn receive(&mut self) -> Option<(u8, Vec<u8>)> {
        let mut header = [0; 5];
        match self
            .stream
            .read_exact(&mut header)
            .map_err(|error| error.kind())
        {
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => return None,
            result => result.unwrap(),
        }
        let mut body = vec![0; (&header[1..]).get_u32() as usize - 4];
        self.stream.read_exact(&mut body).unwrap();
        Some((header[0], body))
    }
}

/// The client's final message of RFC 5802.
fn scram_answer(first: &str, challenge: &str) -> String {
    let fields: Vec<&str> = challenge.split(',').map(|field| &field[2..]).collect();
    let salt = BASE64_STANDARD.decode(fields[1]).unwrap();
    let salted = gen_salted_password(PASSWORD, &salt, fields[2].parse().unwrap()).unwrap();
    let key = hmac(&salted, "Client Key");
    let answer = format!("c=biws,r={}", fields[0]);
    let signature = hmac(
        &Sha256::digest(&key),
        &format!("{first},{challenge},{answer}"),
    );
    let proof: Vec<u8> = key.iter().zip(signature).map(|(a, b)| a ^ b).collect();
    format!("{answer},p={}", BASE64_STANDARD.encode(proof))
}

fn hmac(key: &[u8], text: &str) -> Vec<u8> {
    let keyed = |pad: u8| {
        let block: [u8; 64] = std::array::from_fn(|i| key.get(i).unwrap_or(&0) ^ pad);
        Sha256::new().chain_update(block)
    };
    let inner = keyed(0x36).chain_update(text).finalize();
    keyed(0x5c).chain_update(inner).finalize().to_vec()
}

fn describe(kind: u8, mut body: &[u8]) -> String {
    let text = |bytes: &[u8]| bytes.escape_ascii().to_string();
    let strings: Vec<String> = body.split(|&byte| byte == 0).map(text).collect();
    let field = |code| {
        strings
            .iter()
            .find_map(|field| field.strip_prefix(code))
            .unwrap()
    };
    match kind {
        b'E' | b'N' => format!("{} {}", field('V'), field('C')),
        b'Z' => format!("Ready {}", text(body)),
        b'C' => strings[0].clone(),
        b'S' => format!("{}={}", strings[0], strings[1]),
        b'd' => format!("CopyData {}", text(body)),
        b'v' => format!("Version 3.{} {}", body[3], text(&body[8..])),
        b'D' => {
            let values = (0..body.get_u16()).map(|_| match body.get_i32() {
                -1 => "NULL".to_owned(),
                length => text(&body.copy_to_bytes(length as usize)),
            });
            format!("Row {}", values.collect::<Vec<_>>().join("|"))
        }
        b't' => {
            let types = (0..body.get_u16()).map(|_| body.get_u32());
            format!("Parameters {:?}", types.collect::<Vec<_>>())
        }
        b'T' => format!("Columns {}", body.get_u16()),
        b'G' => "CopyIn".to_owned(),
        b'H' => "CopyOut".to_owned(),
        b'c' => "CopyDone".to_owned(),
        b'1' => "Parsed".to_owned(),
        b'2' => "Bound".to_owned(),
        b'3' => "Released".to_owned(),
        b'n' => "NoData".to_owned(),
        b's' => "Suspended".to_owned(),
        b'I' => "Empty".to_owned(),
        b'R' => "Authenticated".to_owned(),
        other => panic!("unknown message type {other}"),
    }
}

/// One of the messages that open a connection, which have no type byte.
pub fn packet(parts: &[&[u8]]) -> Vec<u8> {
    let body = parts.concat();
    [&(body.len() as u32 + 4).to_be_bytes()[..], &body].concat()
}

pub fn message(kind: u8, parts: &[&[u8]]) -> Vec<u8> {
    [vec![kind], packet(parts)].concat()
}

fn string(text: &str) -> Vec<u8> {
    [text.as_bytes(), b"\0"].concat()
}

pub fn greeting(version: i32, parameters: &[(&str, &str)]) -> Vec<u8> {
    let pairs = [("user", "postgres")].iter().chain(parameters);
    let pairs: Vec<u8> = pairs
        .flat_map(|(name, value)| [string(name), string(value)].concat())
        .collect();
    packet(&[&version.to_be_bytes(), &pairs, b"\0"])
}

pub fn cancel_request(key: &[u8]) -> Vec<u8> {
    packet(&[&80_877_102i32.to_be_bytes(), key])
}

pub fn query(sql: &str) -> Vec<u8> {
    message(b'Q', &[&string(sql)])
}

pub fn parse(statement: &str, sql: &str) -> Vec<u8> {
    message(b'P', &[&string(statement), &string(sql), &[0, 0]])
}

/// Binds text parameters, and asks for text results.
pub fn bind(portal: &str, statement: &str, parameters: &[&str]) -> Vec<u8> {
    let parameters: Vec<_> = parameters.iter().map(|text| text.as_bytes()).collect();
    bind_formats(portal, statement, &[], &parameters, &[])
}

pub fn bind_formats(
    portal: &str,
    statement: &str,
    formats: &[i16],
    parameters: &[&[u8]],
    results: &[i16],
) -> Vec<u8> {
    let put_formats = |body: &mut Vec<u8>, formats: &[i16]| {
        body.put_u16(formats.len() as u16);
        formats.iter().for_each(|&format| body.put_i16(format));
    };
    let mut body = [string(portal), string(statement)].concat();
    put_formats(&mut body, formats);
    body.put_u16(parameters.len() as u16);
    for parameter in parameters {
        body.put_u32(parameter.len() as u32);
        body.put_slice(parameter);
    }
    put_formats(&mut body, results);
    message(b'B', &[&body])
}

pub fn execute(portal: &str, max_rows: i32) -> Vec<u8> {
    message(b'E', &[&string(portal), &max_rows.to_be_bytes()])
}

/// Parse, Bind and Execute of the unnamed statement.
pub fn run(sql: &str) -> Vec<u8> {
    [parse("", sql), bind("", "", &[]), execute("", 0)].concat()
}

pub fn sync() -> Vec<u8> {
    message(b'S', &[])
}

pub fn copy_data(data: &[u8]) -> Vec<u8> {
    message(b'd', &[data])
}

pub fn copy_done() -> Vec<u8> {
    message(b'c', &[])
}
