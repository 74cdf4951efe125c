//! Takes the place of the crate `webpki-roots`, through `[patch]` in the workspace's Cargo.toml.
//!
//! sqlx adds a built-in set of certificate authorities to those in `sslrootcert`, and has no feature that builds
//! without one. With this set empty, the file alone decides, as in libpq. The controller supplies the system's
//! authorities itself when no file is given.
//!
//! Nothing else uses `webpki-roots`. A dependency that began to would trust no server.

pub const TLS_SERVER_ROOTS: &[rustls_pki_types::TrustAnchor<'static>] = &[];
