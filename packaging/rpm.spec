# The programs are built and stripped already. xz is what every rpm since RHEL 8's can read.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global _rpmfilename %%{NAME}-%%{VERSION}-%%{RELEASE}.%%{ARCH}.rpm
%global _buildhost stoker.invalid

Name: @NAME@
Version: @VERSION@
Release: @BUILD@
Summary: @SUMMARY@
License: LicenseRef-Unspecified
Group: System/Management
Packager: Stoker developers <packages@stoker.invalid>
Requires: systemd >= 239
Requires: dbus

%description
Stoker deploys software to Linux machines. A controller pushes ordered steps
to an agent on every node, which runs them as systemd units and reports back.

%install
cp -a %{staged}/. %{buildroot}
cd %{buildroot}
{
  find . -type f -path './etc/*' -printf '%%%%config(noreplace) /%%P\n'
  find -- * -type d -path '*/stoker*' -printf '%%%%dir /%%p\n'
  find usr -type f -name '*-notices.gz' -printf '%%%%license /%%p\n' -o -type f \( -path '*/doc/*' -o -path '*/man/*' \) -printf '%%%%doc /%%p\n' -o -type f -printf '/%%p\n'
} >%{_topdir}/files

%files -f %{_topdir}/files

%post
if [ -f /usr/lib/sysusers.d/@NAME@.conf ]; then
  systemd-sysusers @NAME@.conf
fi
if [ "$1" -eq 1 ]; then
  systemctl --quiet --no-reload enable @NAME@.service
fi
# Steps and deployed services are units of their own, so a restart leaves them alone.
if [ -d /run/systemd/system ]; then
  systemctl daemon-reload
  if [ "$1" -eq 1 ]; then systemctl start @NAME@.service; else systemctl try-restart @NAME@.service; fi || :
fi

%preun
if [ "$1" -eq 0 ]; then
  systemctl --quiet --no-reload disable @NAME@.service || :
  if [ -d /run/systemd/system ]; then systemctl stop @NAME@.service || :; fi
fi

%postun
if [ -d /run/systemd/system ]; then systemctl daemon-reload || :; fi

%changelog
* @DAY@ Stoker developers <packages@stoker.invalid> - @VERSION@-@BUILD@
- Stoker @VERSION@. CHANGELOG.md in the source lists its changes.
