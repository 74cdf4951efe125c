#!/bin/bash
# Writes signed repositories for apt and dnf, with the packages in a folder. Any web server can serve them.
# Usage: repositories.sh FOLDER KEY, where KEY is the GnuPG key that has signed the .rpm files.
set -euo pipefail
umask 022
cd "$1"
key=$2
sign() { gpg --yes --local-user "$key" --digest-algo SHA256 --armor "$@"; }

rm -rf apt dnf
gpg --armor --export-options export-minimal --export -- "$key" >stoker.asc
sha256sum -- *.deb *.rpm >SHA256SUMS
sign --detach-sign SHA256SUMS

install -D -m 0644 -t dnf -- *.rpm
# RHEL 8 cannot read the default of newer versions, which is zstd.
createrepo_c --quiet --general-compress-type gz dnf
sign --detach-sign dnf/repodata/repomd.xml

install -D -m 0644 -t apt/pool -- *.deb
cd apt
architectures=$(for package in pool/*; do dpkg-deb --field "$package" Architecture; done | sort -u | xargs)
for architecture in $architectures; do
  mkdir -p "dists/stable/main/binary-$architecture"
  apt-ftparchive --arch "$architecture" packages pool >"dists/stable/main/binary-$architecture/Packages"
done
fields=(Origin=Stoker Suite=stable Codename=stable Components=main "Architectures=$architectures")
release=$(apt-ftparchive "${fields[@]/#/-oAPT::FTPArchive::Release::}" release dists/stable)
sign --clearsign --output dists/stable/InRelease <<<"$release"
