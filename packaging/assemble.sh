#!/bin/bash
# Makes the .deb and .rpm packages, and their checksums, from programs that have been built.
# Usage: assemble.sh PROGRAMS OUT BUILD [agent], where BUILD numbers the builds of one version.
# For each of $ARCHITECTURES, the folder PROGRAMS/ARCHITECTURE has each program, and its licence notices as PROGRAM.notices.
# The folder $NATIVE_PROGRAMS has builds that run here, which write the man pages and the completions.
# $SIGNING_KEY names a GnuPG key to sign the .rpm files with. apt checks a repository's signature, and none of a .deb.
set -euo pipefail
umask 022
here=$(realpath "$(dirname "$0")") programs=$(realpath "$1") out=$(realpath -m "$2") build=$3
version=$("$NATIVE_PROGRAMS/controller" --version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
mkdir -p "$out"
declare -A debian_names=([x86_64]=amd64 [aarch64]=arm64)

# Fills in a template for the package $name.
fill() {
  sed -e "s/@NAME@/$name/g; s/@VERSION@/$version/g; s/@BUILD@/$build/g; s/@SUMMARY@/$summary/g" \
    -e "s/@PROGRAM@/$program/g; s/@DEB_ARCH@/${debian_names[$architecture]}/g; s/@SIZE@/$(du -sk "$root" | cut -f1)/g" \
    -e "s/@DATE@/$(date -R)/g; s/@DAY@/$(LC_ALL=C date '+%a %b %d %Y')/g" "$here/$1"
}

# Usage: put PATH <CONTENT
put() { install -D -m 0644 /dev/stdin "$root/$1"; }

package() {
  local name=$1 program=$2 summary=$3 xz_level=$4 root=$work/$architecture/$1
  install -D -m 0755 "$programs/$architecture/$program" "$root/usr/bin/$program"
  put "usr/lib/systemd/system/$name.service" <"$here/../systemd/$name.service"
  # A machine's first boot applies the presets, and Fedora's disable every unit that none of them names.
  echo "enable $name.service" | put "usr/lib/systemd/system-preset/80-$name.preset"
  put "usr/share/doc/$name/copyright" <"$here/copyright"
  gzip -9n <"$programs/$architecture/$program.notices" | put "usr/share/doc/$name/third-party-notices.gz"
  "$NATIVE_PROGRAMS/$program" completions bash | put "usr/share/bash-completion/completions/$program"
  "$NATIVE_PROGRAMS/$program" completions fish | put "usr/share/fish/vendor_completions.d/$program.fish"
  mkdir -p "$root/usr/share/man/man1"
  "$NATIVE_PROGRAMS/$program" manual "$root/usr/share/man/man1"
  gzip -9n "$root"/usr/share/man/man1/*

  # The two families look for zsh's completions in different folders.
  "$NATIVE_PROGRAMS/$program" completions zsh | put "usr/share/zsh/site-functions/_$program"
  fill rpm.spec >"$work/$name.spec"
  rpmbuild --quiet -bb --target "$architecture" --define "_topdir $work/rpm" --define "_rpmdir $out" --define "staged $root" \
    --define "_binary_payload w$xz_level.xzdio" "$work/$name.spec"
  if [[ -n ${SIGNING_KEY-} ]]; then
    rpmsign --define "__gpg $(command -v gpg)" --define "_gpg_name $SIGNING_KEY" --addsign "$out/$name-$version-$build.$architecture.rpm" >/dev/null
  fi
  mv "$root/usr/share/zsh/site-functions" "$root/usr/share/zsh/vendor-completions"

  fill deb/changelog | gzip -9n | put "usr/share/doc/$name/changelog.Debian.gz"
  (cd "$root" && find usr -type f -exec md5sum {} +) | put DEBIAN/md5sums
  if [[ -d $root/etc ]]; then (cd "$root" && find etc -type f -printf '/%p\n') | put DEBIAN/conffiles; fi
  fill deb/control | put DEBIAN/control
  for script in postinst prerm postrm; do
    fill "deb/$script.sh" | install -m 0755 /dev/stdin "$root/DEBIAN/$script"
  done
  dpkg-deb --root-owner-group -Zxz "-z$xz_level" --build "$root" "$out" >/dev/null
}

for architecture in $ARCHITECTURES; do
  package stoker-agent stoker-agent "Agent that runs deployment steps as systemd units" 6
done
if [[ ${4-} == agent ]]; then exit; fi

# Each controller serves the agent of every architecture.
for architecture in $ARCHITECTURES; do
  root=$work/$architecture/stoker-controller
  install -D -m 0644 "$here/../systemd/stoker-controller.sysusers" "$root/usr/lib/sysusers.d/stoker-controller.conf"
  install -D -m 0644 -t "$root/etc/stoker" "$here/controller.toml"
  install -D -m 0644 -t "$root/usr/share/stoker/packages" "$out"/stoker-agent?"$version-$build"[_.]*
  package stoker-controller controller "Server and command line that deploy software to nodes" "${CONTROLLER_XZ_LEVEL-6}"
done

cd "$out"
sha256sum -- *.deb *.rpm >SHA256SUMS
