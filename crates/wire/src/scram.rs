//! SCRAM-SHA-256 (RFC 7677), against verifiers stored in PostgreSQL's text form.

use albireo_types::{Error, Result, SqlState};
use base64::prelude::{BASE64_STANDARD, Engine as _};
use bytes::BytesMut;
use pgwire::api::auth::sasl::scram::{
    SCRAM_ITERATIONS, ScramSecret, ScramServerAuth, gen_salted_password,
};
use pgwire::error::PgWireError;
use pgwire::messages::startup::Authentication;
use sha2::{Digest, Sha256};

use crate::frontend::{Body, Request, violation};
use crate::link::Link;

const MECHANISM: &str = "SCRAM-SHA-256";
const SALT_BYTES: usize = 16;

/// What the server stores in place of `password`: `SCRAM-SHA-256$iterations:salt$stored:server`.
pub fn password_verifier(password: &str) -> Result<String> {
    let salt = rand::random::<[u8; SALT_BYTES]>().to_vec();
    let salted = gen_salted_password(password, &salt, SCRAM_ITERATIONS).map_err(Error::internal)?;
    let ScramSecret::Verifier {
        salt,
        iterations,
        stored_key,
        server_key,
    } = ScramSecret::verifier_from_salted_password(salt, salted, SCRAM_ITERATIONS)
    else {
        return Err(Error::internal("SCRAM produced no verifier"));
    };
    let [salt, stored, server] =
        [salt, stored_key, server_key].map(|key| BASE64_STANDARD.encode(key));
    Ok(format!("{MECHANISM}${iterations}:{salt}${stored}:{server}"))
}

fn parse_verifier(verifier: &str) -> Option<ScramSecret> {
    let (parameters, keys) = verifier
        .strip_prefix(MECHANISM)?
        .strip_prefix('$')?
        .split_once('$')?;
    let (iterations, salt) = parameters.split_once(':')?;
    let (stored_key, server_key) = keys.split_once(':')?;
    Some(ScramSecret::Verifier {
        salt: BASE64_STANDARD.decode(salt).ok()?,
        iterations: iterations.parse().ok()?,
        stored_key: BASE64_STANDARD.decode(stored_key).ok()?,
        server_key: BASE64_STANDARD.decode(server_key).ok()?,
    })
}

/// A secret that no password matches. Its salt is the same at each attempt, like a real user's, so
/// that the exchange does not tell which users exist.
fn decoy(user: &str, decoy_key: &[u8]) -> ScramSecret {
    let digest = Sha256::new()
        .chain_update(decoy_key)
        .chain_update(user)
        .finalize();
    ScramSecret::Verifier {
        salt: digest[..SALT_BYTES].to_vec(),
        iterations: SCRAM_ITERATIONS,
        stored_key: rand::random::<[u8; 32]>().to_vec(),
        server_key: Vec::new(),
    }
}

pub(crate) async fn authenticate(
    link: &mut Link<'_>,
    user: &str,
    verifier: Option<&str>,
    decoy_key: &[u8],
) -> Result<()> {
    let refused = |error| match error {
        PgWireError::InvalidPassword(_) => Error::new(
            SqlState::INVALID_PASSWORD,
            format!("password authentication failed for user \"{user}\""),
        ),
        other => violation("malformed SCRAM message").with_detail(other.to_string()),
    };
    let secret = verifier
        .and_then(parse_verifier)
        .unwrap_or_else(|| decoy(user, decoy_key));

    link.output
        .pgwire(&Authentication::SASL(vec![MECHANISM.to_owned()]))?;
    let initial = response(link).await?;
    let (mechanism, first) = Body::decode(&initial, |body| Ok((body.string()?, body.value()?)))?;
    if mechanism != MECHANISM {
        return Err(violation(
            "client selected an invalid SASL authentication mechanism",
        ));
    }
    let (challenge, exchange) = ScramServerAuth::new()
        .on_client_first_message_with_secret(first.unwrap_or_default(), secret)
        .map_err(refused)?;
    link.output
        .pgwire(&Authentication::SASLContinue(challenge.into()))?;

    let signature = exchange
        .on_client_final_message(&response(link).await?)
        .map_err(refused)?;
    link.output
        .pgwire(&Authentication::SASLFinal(signature.into()))?;
    link.output.pgwire(&Authentication::Ok)
}

async fn response(link: &mut Link<'_>) -> Result<BytesMut> {
    match link.message().await? {
        (Request::Password, body) => Ok(body),
        (other, _) => Err(violation(format!(
            "expected SASL response, got {other:?} message"
        ))),
    }
}
