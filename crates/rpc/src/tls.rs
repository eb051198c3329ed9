//! Encryption between peers, and the proof that each end holds the cluster key.
//!
//! Certificates are made up at start and prove nothing. Instead each end sends an HMAC, under the cluster key, of
//! keying material exported from the TLS session (RFC 5705). Someone in the middle has two sessions with different
//! material, and so cannot pass a proof on.

use std::io;
use std::num::NonZeroU32;
use std::sync::Arc;

use albireo_types::{Error, Result};
use ring::{hmac, pbkdf2};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, TlsConnector};

pub(crate) type Socket = tokio_rustls::TlsStream<TcpStream>;

const SERVER_NAME: &str = "peer.albireo";

/// Whoever is dialled sees a proof, and could try guesses of a key that a person chose. This slows that down.
const KEY_ROUNDS: NonZeroU32 = NonZeroU32::new(50_000).unwrap();

/// Each end proves something different, so that a proof cannot be echoed.
#[derive(Clone, Copy)]
pub(crate) enum End {
    Dialer,
    Listener,
}

pub(crate) struct Tls {
    connector: TlsConnector,
    acceptor: TlsAcceptor,
    key: hmac::Key,
}

impl Tls {
    pub fn new(cluster_key: &str) -> Result<Tls> {
        #[expect(
            deprecated,
            reason = "the other providers bring a second cryptography library"
        )]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifier = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(Error::internal)?
            .dangerous()
            .with_custom_certificate_verifier(verifier)
            .with_no_client_auth();

        let own = rcgen::generate_simple_self_signed([SERVER_NAME.to_owned()])
            .map_err(Error::internal)?;
        let private_key = PrivatePkcs8KeyDer::from(own.signing_key.serialize_der());
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_protocol_versions(&[&rustls::version::TLS13])
            .map_err(Error::internal)?
            .with_no_client_auth()
            .with_single_cert(vec![own.cert.der().clone()], private_key.into())
            .map_err(Error::internal)?;
        server.send_tls13_tickets = 0;

        let mut key = [0; 32];
        let salt = b"albireo cluster key";
        pbkdf2::derive(
            pbkdf2::PBKDF2_HMAC_SHA256,
            KEY_ROUNDS,
            salt,
            cluster_key.as_bytes(),
            &mut key,
        );
        Ok(Tls {
            connector: Arc::new(client).into(),
            acceptor: Arc::new(server).into(),
            key: hmac::Key::new(hmac::HMAC_SHA256, &key),
        })
    }

    pub async fn connect(&self, address: &str) -> io::Result<Socket> {
        let socket = TcpStream::connect(address).await?;
        socket.set_nodelay(true)?;
        let name = ServerName::try_from(SERVER_NAME).map_err(io::Error::other)?;
        Ok(self.connector.connect(name, socket).await?.into())
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<Socket> {
        socket.set_nodelay(true)?;
        Ok(self.acceptor.accept(socket).await?.into())
    }

    pub fn prove(&self, socket: &Socket, end: End) -> io::Result<Vec<u8>> {
        Ok(hmac::sign(&self.key, &challenge(socket, end)?)
            .as_ref()
            .to_vec())
    }

    pub fn is_proof(&self, socket: &Socket, end: End, proof: &[u8]) -> io::Result<bool> {
        Ok(hmac::verify(&self.key, &challenge(socket, end)?, proof).is_ok())
    }
}

fn challenge(socket: &Socket, end: End) -> io::Result<[u8; 32]> {
    let (label, context) = (b"EXPORTER-albireo-peer", Some(&[end as u8][..]));
    let exported = match socket {
        Socket::Client(socket) => socket
            .get_ref()
            .1
            .export_keying_material([0; 32], label, context),
        Socket::Server(socket) => socket
            .get_ref()
            .1
            .export_keying_material([0; 32], label, context),
    };
    exported.map_err(io::Error::other)
}

#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
