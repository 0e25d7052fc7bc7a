# shellcheck shell=bash disable=SC2154
# Freezes a launch: the working tree, the command and the version of every package.
# Files keep their whole path under the snapshot's tree/, so relative paths mean the same there.

MAX_MEGABYTES=200
MAX_FILES=20000
PYTHON=3.14
here=$(pwd -P)
home=$(cd "$HOME" && pwd -P)

# take_snapshot FOLDER EXTRA CACHE [UV_OPTION...], where EXTRA is geopo's for the accelerator.
take_snapshot() {
  local folder=$1 extra=$2 cache=$3 words uv_version
  shift 3
  need git
  need uv "Try: pip install uv"
  choose_files
  check_command
  if [ -z "$dry_run" ]; then
    rm -rf "$folder"
    mkdir -p "$folder/tree$here"
    sed 's,^/,./,' "$scratch/files" | tr '\n' '\0' | tar -chf - -C / --null -T - |
      tar -xf - -C "$folder/tree"
    cp -R "$lib" "$folder/lib"
    uv_version=$(uv --version | cut -d' ' -f2)
    printf '%s\0' "$uv_version" "$PYTHON" "$checkout" "$here" "$cache" "${words[@]}" \
      >"$folder/launch"
  fi
  printf '%s\n' "${packages[@]}" >"$scratch/packages.in"
  # uv keeps the versions that the output file already has, so a later snapshot keeps them too.
  run uv pip compile --quiet --directory="$folder/tree$checkout" setup.py "$scratch/packages.in" \
    --extra="$extra" --python-version="$PYTHON" "$@" --no-header --no-annotate \
    --output-file="$state/requirements.txt" || die "uv could not choose the packages' versions."
  [ "$dry_run" ] || cp "$state/requirements.txt" "$folder"
  say "The workers run: geopo $(quoted "${words[@]}")"
}

take_tpu_snapshot() {
  take_snapshot "$1" tpu "${store:+$store/jax}" --python-platform=x86_64-manylinux_2_35
}

# Finds a mistake before any machine is billed, with the checkout's code and a Python that can run it.
check_command() {
  local geopo python candidates=(python3)
  local in_checkout=(env "PYTHONPATH=$checkout${PYTHONPATH:+:$PYTHONPATH}" PYTHONDONTWRITEBYTECODE=1)
  if geopo=$(type -P geopo); then
    candidates=("$(sed -n '1s/^#!\(.*python[0-9.]*\).*/\1/p' "$geopo")" "${geopo%/*}/python" python3)
  fi
  for python in "${candidates[@]}"; do
    if "${in_checkout[@]}" "$python" -c 'import geopo.config, geopo.experiment' 2>/dev/null; then
      "${in_checkout[@]}" "$python" "$lib/check_command.py" "${command[@]}" >&2 ||
        die "geopo refuses this command, so nothing was launched."
      return
    fi
  done
  say "geopo is not installed here, so its command is not checked."
}

# Lists the files in $scratch/files, and sets `words` to the command as the snapshot needs it.
choose_files() {
  local word
  git init --quiet --bare "$scratch/git"
  : >"$scratch/files"
  : >"$scratch/trees"
  add_tree "$checkout"
  add_tree "$here"
  words=()
  for word in "${command[@]}"; do
    case $word in
      --workdir=* | --output=* | --config.prompt.system=* | --config.prompt.format=*) ;;
      *) add_named_paths ;;
    esac
    words+=("$word")
  done
  LC_ALL=C sort -u -o "$scratch/files" "$scratch/files"
  check_size
}

holds_home() { [[ $home/ == "${1%/}"/* ]]; }

# A repository of dotfiles is no project's.
repository_of() {
  local top
  top=$(git -C "$1" rev-parse --show-toplevel 2>/dev/null) && ! holds_home "$top" && echo "$top"
}

# Adds the repository that holds a folder, or the folder if there is none; never a whole home.
add_tree() {
  local top
  top=$(repository_of "$1") || top=$1
  if holds_home "$top" || grep -Fxq -- "$top" "$scratch/trees"; then return 0; fi
  printf '%s\n' "$top" >>"$scratch/trees"
  list_folder "$top" >>"$scratch/files"
}

list_folder() {
  local file git=(git -C "$1")
  # Outside a repository, an empty one lets git apply the folder's .gitignore files.
  repository_of "$1" >/dev/null || git+=(--git-dir="$scratch/git" --work-tree=.)
  "${git[@]}" ls-files -z --cached --others --exclude-standard | while IFS= read -r -d '' file; do
    file=${file%/}
    if is_secret "$file" || is_generated "$1" "$file"; then
      continue
    elif [ -f "$1/$file" ]; then
      printf '%s\n' "$1/$file"
    elif [ -e "$1/$file/.git" ] && [ ! -L "$1/$file" ]; then
      list_folder "$1/$file"
    fi
  done
}

is_secret() {
  case /$1 in
    */.env | */.env.* | *.env | */.envrc | */.netrc | */.pypirc | */.npmrc | */.git-credentials | \
      */.ssh/* | */.aws/* | */.kube/* | */.gnupg/* | */.config/gcloud/* | */id_rsa* | \
      */id_ed25519* | */id_ecdsa* | *.pem | *.key | *.p12 | *credentials*.json | */key.json | \
      *[-_]key.json | *service[-_]account*.json | */token | */token.txt | *[-_.]token | \
      *[-_]token.txt | */secrets.json | */secrets.toml | */secrets.y*ml) return 0 ;;
  esac
  return 1
}

is_ignored() { repository_of "${1%/*}" >/dev/null && git -C "${1%/*}" check-ignore --quiet -- "$1"; }
is_run() { [[ -e $1/run.json && (-e $1/metrics.jsonl || -e $1/checkpoints) ]]; }

# Whether the path $2, under the folder $1, is in a run, a virtual environment or a launch.
is_generated() {
  local path=$1/$2
  case $path in "$launches"/* | "$scratch"/* | */__pycache__/* | *$'\n'*) return 0 ;; esac
  while [ "$path" != "$1" ]; do
    if is_run "$path" || [[ -e $path/pyvenv.cfg || -e $path/conda-meta ]]; then return 0; fi
    path=${path%/*}
  done
  return 1
}

# Adds the files that `word` names, as in --config=a.py or --config.reward.name=math,b.py:f.
add_named_paths() {
  local flag='' rest=$word part
  case $word in --*=*) flag=${word%%=*}= rest=${word#*=} ;; esac
  word=$flag
  while :; do
    part=${rest%%,*}
    add_named_path
    word+=$part
    [[ $rest == *,* ]] || break
    word+=, rest=${rest#*,}
  done
}

# Adds the path in `part`, if it has one, and respells it where it would miss the snapshot.
add_named_path() {
  local pattern="^([[( \"']*(model:)?)(.*[^]) \"'])[]) \"']*$"
  local before path after file spelt folder leaf
  [[ $part =~ $pattern ]] || return 0
  before=${BASH_REMATCH[1]} path=${BASH_REMATCH[3]}
  case $path in *.py:*) path=${path%.py:*}.py ;; *) [ -e "$path" ] || path=${path%@*} ;; esac
  after=${part:${#before}+${#path}}
  case $path in \~/*) file=$HOME/${path#??} ;; *) file=$path ;; esac
  if [ ! -e "$file" ] && [[ $flag$file == --config=*.py ]]; then die "There is no file $path."; fi
  # A bare word may be a built-in's name, and a cluster reads its data and models in place.
  [[ -e $file && $file == *[./]* && $file == *[[:alnum:]]* ]] || return 0
  [[ $file == *.py || -z $shared_disk ]] || return 0

  if [ -d "$file" ]; then spelt=$file leaf=''; else spelt=$(dirname -- "$file") leaf=/${file##*/}; fi
  folder=$(cd -P -- "$spelt" && pwd -P)
  file=$folder$leaf
  if [[ $path == [/~]* || $folder != "$(cd "$here" && cd -- "$spelt" && pwd)" ]]; then
    part=$before$(printf '%s' "$here" | sed 's,/[^/]*,../,g')${file#/}$after
  fi
  if is_secret "$file" || is_ignored "$file"; then
    die "The command names $path, but a snapshot leaves out secrets and what git ignores."
  elif [ -d "$file" ]; then
    ! is_run "$file" || die "$path is a run's folder. Copy it to gs:// and name it there."
    list_folder "$file" >>"$scratch/files"
  else
    printf '%s\n' "$file" >>"$scratch/files"
    [[ $file != *.py ]] || add_tree "$folder" # It may import or name the files beside it.
  fi
}

check_size() {
  local count megabytes largest advice="Add what the run does not need to .gitignore."
  count=$(($(wc -l <"$scratch/files")))
  [ "$count" -le $MAX_FILES ] ||
    die "The snapshot would have $count files, and the limit is $MAX_FILES. $advice"
  tr '\n' '\0' <"$scratch/files" | xargs -0 wc -c | grep / | sort -rn >"$scratch/sizes"
  megabytes=$(awk '{ bytes += $1 } END { printf "%d", bytes / 1e6 + 1 }' "$scratch/sizes")
  read -r _ largest <"$scratch/sizes"
  [ "$megabytes" -le $MAX_MEGABYTES ] ||
    die "The snapshot would be $megabytes MB, and the limit is $MAX_MEGABYTES." \
      "Its largest file is $largest. $advice"
  say "The snapshot has $count files, $megabytes MB, from: $(paste -sd ' ' "$scratch/trees")"
}
