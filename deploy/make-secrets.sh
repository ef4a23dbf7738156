#!/usr/bin/env bash
# Makes an authority, the server's certificate and a token for docker-compose.tls.yml, in
# GRADWIRE_SECRETS or else deploy/secrets. Arguments are further DNS names of the server.
set -euo pipefail

folder=${GRADWIRE_SECRETS:-$(dirname "$0")/secrets}
if [[ -e $folder ]]; then
  echo "make-secrets.sh: $folder exists; remove it to make new secrets" >&2
  exit 1
fi
names=DNS:server,DNS:localhost,IP:127.0.0.1
for name in "$@"; do names+=,DNS:$name; done

# The folder keeps other users out. The files must be readable by the containers' user.
mkdir -m 700 "$folder"
cd "$folder"
certify=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365)
"${certify[@]}" -keyout ca.key -out ca.pem -subj /CN=gradwire-ca
"${certify[@]}" -keyout server.key -out server.pem -subj /CN=server -CA ca.pem -CAkey ca.key \
  -addext basicConstraints=CA:FALSE -addext "subjectAltName=$names"
openssl rand -hex 32 >token
chmod 644 ca.pem server.pem server.key token
