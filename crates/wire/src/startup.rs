//! From the first byte to a session: encryption requests, cancel requests, the protocol version,
//! authentication and the client's settings.

use albireo_engine::Session;
use albireo_types::{Error, Result, SqlState};
use bytes::Bytes;
use pgwire::messages::startup::{BackendKeyData, NegotiateProtocolVersion, SecretKey};

use crate::frontend::{Body, violation};
use crate::link::Link;
use crate::registry::Registration;
use crate::scram;
use crate::server::Shared;

const CANCEL_REQUEST: i32 = 80_877_102;
const SSL_REQUEST: i32 = 80_877_103;
const GSS_REQUEST: i32 = 80_877_104;
const MAJOR_VERSION: i32 = 3;
/// Protocol 3.2 differs from 3.0 only in its longer cancel keys.
const NEWEST_MINOR_VERSION: i32 = 2;

#[derive(Debug, Default, PartialEq)]
struct Greeting {
    minor_version: i32,
    user: String,
    database: String,
    /// In the order in which they apply.
    settings: Vec<(String, String)>,
    /// Extensions of the protocol, of which we know none.
    extensions: Vec<String>,
}

/// Returns `None` after a cancel request, which gets no answer.
pub(crate) async fn open_session<'a>(
    link: &mut Link<'_>,
    shared: &'a Shared,
) -> Result<Option<(Session, Registration<'a>)>> {
    let Some(greeting) = read_greeting(link, shared).await? else {
        return Ok(None);
    };
    let Greeting {
        minor_version,
        user,
        database,
        settings,
        extensions,
    } = greeting;
    if minor_version > NEWEST_MINOR_VERSION || !extensions.is_empty() {
        let version = MAJOR_VERSION << 16 | minor_version.min(NEWEST_MINOR_VERSION);
        link.output
            .pgwire(&NegotiateProtocolVersion::new(version, extensions))?;
    }

    let engine = shared.engine.get().ok_or_else(|| {
        Error::new(
            SqlState::CANNOT_CONNECT_NOW,
            "the database system is starting up",
        )
        .with_detail("The node is opening its data, or waiting for a majority of its cluster.")
    })?;
    let verifier = engine.verifier(&user);
    scram::authenticate(link, &user, verifier.as_deref(), &shared.decoy_key).await?;
    link.authenticated = true;

    let session = engine.connect(&user, &database, &settings)?;
    let secret: [u8; 32] = rand::random();
    let secret = if minor_version >= 2 {
        &secret[..]
    } else {
        &secret[..4]
    };
    let process_id = session.process_id();
    let registration = shared
        .registry
        .register(process_id, secret, session.interrupt())?;
    let key = SecretKey::Bytes(Bytes::copy_from_slice(secret));
    link.output.pgwire(&BackendKeyData::new(process_id, key))?;
    Ok(Some((session, registration)))
}

async fn read_greeting(link: &mut Link<'_>, shared: &Shared) -> Result<Option<Greeting>> {
    let mut declined = Vec::new();
    loop {
        let packet = link.startup_packet().await?;
        let mut body = Body(&packet);
        match body.int32()? {
            CANCEL_REQUEST => {
                shared.registry.cancel(body.int32()?, body.0);
                return Ok(None);
            }
            request @ (SSL_REQUEST | GSS_REQUEST) if !declined.contains(&request) => {
                if link.has_input() {
                    return Err(violation(
                        "received data before answering an encryption request",
                    ));
                }
                declined.push(request);
                link.output.raw(b"N");
            }
            version => return parse_greeting(version, body.0).map(Some),
        }
    }
}

fn parse_greeting(version: i32, parameters: &[u8]) -> Result<Greeting> {
    let (major, minor_version) = (version >> 16, version & 0xffff);
    if major != MAJOR_VERSION {
        return Err(Error::new(
            SqlState::FEATURE_NOT_SUPPORTED,
            format!(
                "unsupported frontend protocol {major}.{minor_version}: server supports 3.0 to 3.{NEWEST_MINOR_VERSION}"
            ),
        ));
    }
    let mut greeting = Greeting {
        minor_version,
        ..Greeting::default()
    };
    let mut options = "";
    Body::decode(parameters, |body| {
        loop {
            let name = body.string()?;
            if name.is_empty() {
                return Ok(());
            }
            match (name, body.string()?) {
                ("user", user) => greeting.user = user.to_owned(),
                ("database", database) => greeting.database = database.to_owned(),
                ("options", value) => options = value,
                ("replication", "false" | "off" | "no" | "0") => {}
                ("replication", _) => return Err(Error::unsupported("a replication connection")),
                _ if name.starts_with("_pq_.") => greeting.extensions.push(name.to_owned()),
                (_, value) => greeting.settings.push((name.to_owned(), value.to_owned())),
            }
        }
    })?;
    if greeting.user.is_empty() {
        return Err(Error::new(
            SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
            "no PostgreSQL user name specified in startup packet",
        ));
    }
    if greeting.database.is_empty() {
        greeting.database.clone_from(&greeting.user);
    }
    // As in PostgreSQL, a parameter of its own overrides the same setting in `options`.
    greeting.settings.splice(..0, parse_options(options)?);
    Ok(greeting)
}

/// Reads `-c name=value` and `--name=value`, the settings of a server's command line.
fn parse_options(options: &str) -> Result<Vec<(String, String)>> {
    let mut settings = Vec::new();
    let mut words = split_words(options).into_iter();
    while let Some(word) = words.next() {
        let assignment = match word.strip_prefix("--").or(word.strip_prefix("-c")) {
            Some("") => words.next().unwrap_or_default(),
            Some(attached) => attached.to_owned(),
            None if word.starts_with('-') => {
                let error = Error::unsupported(format!("command-line option \"{word}\""));
                return Err(error.with_hint("Give settings as \"-c name=value\"."));
            }
            None => {
                let message = format!("invalid command-line argument for server process: {word}");
                return Err(Error::new(SqlState::SYNTAX_ERROR, message));
            }
        };
        let Some((name, value)) = assignment.split_once('=') else {
            let message = format!("-c {assignment} requires a value");
            return Err(Error::new(SqlState::SYNTAX_ERROR, message));
        };
        settings.push((name.replace('-', "_"), value.to_owned()));
    }
    Ok(settings)
}

/// Splits at white space. A backslash makes the next character an ordinary one.
fn split_words(text: &str) -> Vec<String> {
    let mut words = vec![String::new()];
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        let last = words.len() - 1;
        match character {
            '\\' => words[last].extend(characters.next()),
            _ if character.is_ascii_whitespace() => words.push(String::new()),
            _ => words[last].push(character),
        }
    }
    words.retain(|word| !word.is_empty());
    words
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::seq::IndexedRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    const VERSION_3_0: i32 = 3 << 16;

    #[test]
    fn options_come_before_other_settings() {
        let packet =
            b"TimeZone\0UTC\0options\0-c a=1  -cb=x\\ y\\\\ --c-d=e=f-g\0user\0ann\0_pq_.x\0y\0\0";
        let settings = [
            ("a", "1"),
            ("b", "x y\\"),
            ("c_d", "e=f-g"),
            ("TimeZone", "UTC"),
        ];
        let expected = Greeting {
            minor_version: 0,
            user: "ann".into(),
            database: "ann".into(),
            settings: settings
                .map(|(name, value)| (name.into(), value.into()))
                .into(),
            extensions: vec!["_pq_.x".into()],
        };
        assert_eq!(parse_greeting(VERSION_3_0, packet), Ok(expected));
    }

    #[test]
    fn bad_greetings_get_their_own_errors() {
        let cases: [(i32, &[u8], &str); 8] = [
            (2 << 16, b"user\0ann\0\0", "0A000"),
            (VERSION_3_0, b"\0", "28000"),
            (VERSION_3_0, b"user\0ann\0", "08P01"),
            (VERSION_3_0, b"user\0ann\0\0x", "08P01"),
            (VERSION_3_0, b"user\0\xff\0\0", "22021"),
            (VERSION_3_0, b"user\0ann\0replication\0true\0\0", "0A000"),
            (VERSION_3_0, b"user\0ann\0options\0-c a\0\0", "42601"),
            (VERSION_3_0, b"user\0ann\0options\0a=1\0\0", "42601"),
        ];
        for (version, packet, state) in cases {
            assert_eq!(
                parse_greeting(version, packet).unwrap_err().state.as_str(),
                state
            );
        }
    }

    #[test]
    fn any_escaped_value_survives_options() {
        let mut random = StdRng::seed_from_u64(4);
        let alphabet = ['a', 'é', ' ', '\t', '\\', '=', '-', 'c'];
        for _ in 0..5000 {
            let length = random.random_range(0..8);
            let value: String = (0..length)
                .filter_map(|_| alphabet.choose(&mut random))
                .collect();
            let escaped: String = value
                .chars()
                .flat_map(|character| ['\\', character])
                .collect();
            assert_eq!(
                parse_options(&format!("-c x={escaped}")),
                Ok(vec![("x".into(), value.clone())])
            );
            if let Err(error) = parse_options(&value) {
                assert!(["42601", "0A000"].contains(&error.state.as_str()));
            }
        }
    }
}
