// Package wire is the contract with clients: metadata names, reasons, and the
// form of a key. Clients in other languages depend on every value here, and no
// error made here holds a key or a caller.
package wire

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"uuid"
)

// Metadata names.
const (
	KeyEntry      = "idempotency-key"
	ReplayEntry   = "idempotency-replay"
	ReplayedEntry = "idempotency-replayed"
	PushbackEntry = "grpc-retry-pushback-ms"
	// AttemptEntry is go-grpc-middleware's mark on each attempt after the first.
	AttemptEntry = "x-retry-attempt"
	// OldAttemptEntry is how its version 1 spells that.
	OldAttemptEntry = "x-retry-attempty"
)

// GlobalScope is the scope of all callers where they are not told apart.
const GlobalScope = "*"

// MaxKeyBytes bounds a key, or all the parts of a composite one.
const MaxKeyBytes = 255

// Cause is an error whose text may be shown to the caller.
type Cause string

func (c Cause) Error() string { return string(c) }

// Explain adds err's text to a message if it is a Cause. Any other may hold a secret.
func Explain(message string, err error) string {
	if cause, ok := errors.AsType[Cause](err); ok {
		return message + ": " + string(cause)
	}
	return message
}

var entryForm = regexp.MustCompile(`^[a-z0-9_.-]+$`)

// EntryName returns a metadata name as gRPC has it.
func EntryName(entry string) string { return strings.ToLower(strings.TrimSpace(entry)) }

// CheckEntry refuses an EntryName that gRPC would.
func CheckEntry(entry string) error {
	if !entryForm.MatchString(entry) {
		return fmt.Errorf("%q is not a metadata name", entry)
	}
	return nil
}

// Single returns the one value that an entry's values agree on after clean,
// or "" if there are none.
func Single(entry string, values []string, clean func(string) string) (string, error) {
	if len(values) == 0 {
		return "", nil
	}
	if strings.HasSuffix(entry, "-bin") {
		clean = strings.Clone // every byte counts
	}
	value := clean(values[0])
	for _, other := range values[1:] {
		if clean(other) != value {
			return "", Cause(fmt.Sprintf("the metadata entry %q has differing values", entry))
		}
	}
	return value, nil
}

// Key returns the key in an entry's values, or "".
func Key(entry string, values []string) (string, error) {
	return Single(entry, values, unquote)
}

// unquote drops surrounding space and the quotes of an HTTP header's standard form.
func unquote(value string) string {
	value = strings.TrimSpace(value)
	if last := len(value) - 1; last > 0 && value[0] == '"' && value[last] == '"' {
		return value[1:last]
	}
	return value
}

// CheckKey refuses a key that is too long.
func CheckKey(parts ...string) error {
	if size := len(strings.Join(parts, "")); size > MaxKeyBytes {
		return Cause(fmt.Sprintf("it has %d bytes, and the limit is %d", size, MaxKeyBytes))
	}
	return nil
}

// AsksReplay reads the values of ReplayEntry.
func AsksReplay(values []string) bool {
	return slices.ContainsFunc(values, func(value string) bool {
		asks, _ := strconv.ParseBool(unquote(value))
		return asks
	})
}

// Replayable reports whether a response's metadata entry may be stored and sent
// again. Credentials may not: they are for the one caller who was there.
func Replayable(name string) bool {
	return name != PushbackEntry && !strings.Contains(name, "cookie") && !strings.HasSuffix(name, "authorization") && !strings.HasSuffix(name, "authentication-info")
}

// FormatKey writes a version 4 UUID, which AIP-155 fields require.
func FormatKey(b [16]byte) string {
	b[6], b[8] = b[6]&0x0f|0x40, b[8]&0x3f|0x80
	return uuid.UUID(b).String()
}

// IsText reports whether gRPC can carry s as the value of a text entry.
func IsText(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' })
}
