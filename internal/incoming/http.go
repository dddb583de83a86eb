package incoming

import (
	"context"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency/internal/guard"
	"github.com/idempotency/idempotency/internal/record/answer"
	"github.com/idempotency/idempotency/internal/wire"
)

// HTTPCall is an RPC that came through an HTTP framework such as Connect.
type HTTPCall struct {
	Method        string
	Request       any
	RequestHeader http.Header
	// Header and Trailer go with any reply. Interceptors, the handler and the guard all write to them.
	Header, Trailer http.Header
}

// HTTPReply is the answer of a handler, or of ServeHTTP.
type HTTPReply struct {
	Response any
	Err      error
	// A handler sets Header and Trailer to those that its response or error carries.
	Header, Trailer http.Header
	// ServeHTTP sets Guarded if the handler ran under the guard.
	Guarded bool
}

// ServeHTTP answers a call from its record, refuses it, or runs handler.
func ServeHTTP(ctx context.Context, g *guard.Guard, call HTTPCall, handler func(context.Context) HTTPReply) (reply HTTPReply) {
	s := &httpStream{call: call}
	ctx = grpc.NewContextWithServerTransportStream(metadata.NewIncomingContext(ctx, wire.FromHTTP(call.RequestHeader)), s)
	r, guarded := NewRequest(ctx, g, call.Method, call.Request)
	if !guarded {
		own := handler(ctx)
		return HTTPReply{Response: own.Response, Err: g.Passed(ctx, r.Policy, r.Message, own.Err)}
	}
	// Outer interceptors set their headers again on a replay, so those are not stored.
	r.Headers, s.outerHeader, s.outerTrailer = s, call.Header.Clone(), call.Trailer.Clone()
	var own HTTPReply
	reply.Response, reply.Err = Serve(ctx, g, r, func() []string { return s.pushback }, func(ctx context.Context) (any, error) {
		reply.Guarded = true
		defer maps.Copy(call.RequestHeader, maps.Clone(call.RequestHeader)) // outer interceptors get the key back
		maps.DeleteFunc(call.RequestHeader, func(name string, _ []string) bool { return guard.From(ctx).Hides(strings.ToLower(name)) })
		defer func() { s.end(own) }() // even after a panic
		own = handler(ctx)
		return own.Response, own.Err
	})
	if own.Err != nil && reply.Err == nil {
		// The handler failed after committing. Its caller gets the committed response, and so needs its headers.
		_, _ = s.SetHeader(added(s.staged.Header, nil)), s.SetTrailer(added(s.staged.Trailer, nil))
	}
	return reply
}

// httpStream writes what is set through package grpc into the call's headers. So
// the guard finds all that a handler has set in one place, whenever it looks.
type httpStream struct {
	outerHeader, outerTrailer http.Header // as they were before the handler ran
	pushback                  []string    // which the handler tried to send; set when it ends

	mu     sync.Mutex // guards the rest, since gRPC lets any goroutine set metadata
	call   HTTPCall
	own    HTTPReply // the handler's latest answer, whether staged or returned
	staged HTTPReply // the last that it tried to commit
}

func (s *httpStream) Method() string                  { return s.call.Method }
func (s *httpStream) SetHeader(md metadata.MD) error  { return s.add(s.call.Header, md) }
func (s *httpStream) SendHeader(md metadata.MD) error { return s.add(s.call.Header, md) }
func (s *httpStream) SetTrailer(md metadata.MD) error { return s.add(s.call.Trailer, md) }

func (s *httpStream) add(header http.Header, md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	wire.AddToHTTP(header, md)
	return nil
}

// Staging notes the headers of a response that is stored before its handler returns.
func (s *httpStream) Staging(response any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.staged = HTTPReply{}
	if carrier, ok := response.(httpResponse); ok {
		s.staged = HTTPReply{Header: carrier.Header(), Trailer: carrier.Trailer()}
	}
	s.own = s.staged
}

type httpResponse interface {
	Header() http.Header
	Trailer() http.Header
}

// end notes the handler's answer, and takes out the entries that only the guard may send.
func (s *httpStream) end(own HTTPReply) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.own = own
	for _, header := range []http.Header{s.call.Header, own.Header, s.call.Trailer, own.Trailer} {
		s.pushback = append(s.pushback, header.Values(wire.PushbackEntry)...)
		wire.DropGuardEntries(header)
	}
}

// Recorded is for the guard, to store with the handler's answer.
func (s *httpStream) Recorded() (header, trailer []*answer.Pair) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return answer.Pairs(metadata.Join(added(s.call.Header, s.outerHeader), added(s.own.Header, nil))),
		answer.Pairs(metadata.Join(added(s.call.Trailer, s.outerTrailer), added(s.own.Trailer, nil)))
}

// added returns the values that header has gained since before, less the guard's own entries.
func added(header, before http.Header) metadata.MD {
	gained := http.Header{}
	for name, values := range header {
		gained[name] = slices.DeleteFunc(slices.Clone(values), func(value string) bool { return slices.Contains(before[name], value) })
	}
	wire.DropGuardEntries(gained)
	return wire.FromHTTP(gained)
}
