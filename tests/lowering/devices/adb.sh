#!/bin/bash
# A stand-in for adb. The phone is the folder $PHONE, and its shell is this machine's.
# A file in $PHONE makes it misbehave: full, gone, or vanishes (at its next run).
on_phone() { printf '%s' "${1//\/data\/local\/tmp/$PHONE/tmp}"; }

if [ "$1" = devices ]; then
  echo "List of devices attached"
  exec cat "$PHONE/devices"
fi
serial=$2 command=$3
shift 3
echo "$command $*" >>"$PHONE/calls"
[ -e "$PHONE/vanishes" ] && [[ $* == *"sh run.sh"* ]] && touch "$PHONE/gone" && exit 0
[ -e "$PHONE/gone" ] && echo "adb: device '$serial' not found" >&2 && exit 1
case $command in
shell) PATH=$PHONE/bin:$PATH setsid --fork --wait sh -c "$(on_phone "$1")" ;;
pull) cp -r "$(on_phone "$1")" "$2" ;;
push)
  [ -e "$PHONE/full" ] && echo "adb: error: remote write failed: No space left on device" && exit 1
  folder=$(on_phone "${*: -1}")
  cp "${@:1:$#-1}" "$folder" || exit
  [ ! -e "$folder/run.sh" ] || sed -i -e "s|/data/local/tmp|$PHONE/tmp|g" \
    -e "s|LD_LIBRARY_PATH=|&$PHONE/vendor:|" "$folder/run.sh"
  ;;
esac
