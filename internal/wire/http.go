package wire

import (
	"encoding/base64"
	"net/http"
	"slices"
	"strings"

	"google.golang.org/grpc/metadata"
)

var transportHeaders = []string{"content-length", "content-encoding", "accept-encoding", "connection", "keep-alive", "upgrade", "expect"}

// isTransportHeader reports whether a lower-case name belongs to one HTTP exchange,
// and would break another if it were forwarded or replayed.
func isTransportHeader(name string) bool {
	return strings.HasPrefix(name, "connect-") || slices.Contains(transportHeaders, name)
}

// FromHTTP returns HTTP headers as gRPC metadata.
func FromHTTP(header http.Header) metadata.MD {
	md := make(metadata.MD, len(header))
	for name, values := range header {
		if name = strings.ToLower(name); isTransportHeader(name) {
			continue
		}
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				if decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(value, "=")); err == nil {
					value = string(decoded)
				}
			}
			md[name] = append(md[name], value)
		}
	}
	return md
}

// AddToHTTP adds gRPC metadata to HTTP headers.
func AddToHTTP(header http.Header, md metadata.MD) {
	for name, values := range md {
		for _, value := range values {
			if strings.HasSuffix(name, "-bin") {
				value = base64.RawStdEncoding.EncodeToString([]byte(value))
			}
			header.Add(name, value)
		}
	}
}

// DropGuardEntries takes out the headers that only a guard may send. A handler
// has them when it passes on those of a downstream call.
func DropGuardEntries(header http.Header) {
	header.Del(ReplayedEntry)
	header.Del(PushbackEntry)
}
