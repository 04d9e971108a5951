"""Signs people in through an OpenID Connect identity provider."""
