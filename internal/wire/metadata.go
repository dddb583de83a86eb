// Package wire is the contract with clients: metadata names, reasons, and the
// form of a key.
package wire

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// Metadata names.
const (
	KeyEntry      = "idempotency-key"
	ReplayEntry   = "idempotency-replay"
	ReplayedEntry = "idempotency-replayed"
	PushbackEntry = "grpc-retry-pushback-ms"
)

// MaxKeyBytes bounds a key, or all the parts of a composite one.
const MaxKeyBytes = 255

// Cause is an error whose text may be shown to the caller.
type Cause string

func (c Cause) Error() string { return string(c) }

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
	size := 0
	for _, part := range parts {
		size += len(part)
	}
	if size > MaxKeyBytes {
		return Cause(fmt.Sprintf("it has %d bytes, and the limit is %d", size, MaxKeyBytes))
	}
	return nil
}

// AsksReplay reads the values of ReplayEntry.
func AsksReplay(values []string) bool {
	for _, value := range values {
		if asks, _ := strconv.ParseBool(unquote(value)); asks {
			return true
		}
	}
	return false
}

// IsText reports whether gRPC can carry s as the value of a text entry.
func IsText(s string) bool {
	return !strings.ContainsFunc(s, func(r rune) bool { return r < ' ' || r > '~' })
}
