package connectidem_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
	"github.com/idempotency/idempotency/ext/connectidem"
	"github.com/idempotency/idempotency/internal/test/testpb"
)

func TestCurl(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("curl"); err != nil {
		t.Skip("curl is not installed")
	}
	s := serve(t, setup{})
	const key, replay = `Idempotency-Key: "k"`, "Idempotency-Replay: true"
	for _, call := range []struct {
		body    string
		headers []string
		want    []string
	}{
		{`{"item": "book"}`, nil, []string{" 400 ", "invalid_argument", "KEY_MISSING"}},
		{`{"item": "book"}`, []string{key}, []string{" 200 ", `"1"`}},
		{`{"item":"book"}`, []string{key}, []string{" 409 ", "already_exists", "DUPLICATE"}},
		{`{"item": "book"}`, []string{key, replay}, []string{" 200 ", `"1"`, "Idempotency-Replayed: true"}},
		{`{"item": "lamp"}`, []string{key}, []string{" 400 ", "KEY_REUSED"}},
	} {
		args := []string{"-si", "--noproxy", "*", "-H", "Content-Type: application/json", "-H", "x-user-id: user-1", "-d", call.body, s.URL + guarded}
		for _, header := range call.headers {
			args = append(args, "-H", header)
		}
		output := string(ok(exec.CommandContext(t.Context(), "curl", args...).CombinedOutput()))
		if slices.ContainsFunc(call.want, func(part string) bool { return !strings.Contains(output, part) }) {
			t.Errorf("%v: want %q in:\n%s", call.headers, call.want, output)
		}
	}
	equal(t, "runs", s.runs.Load(), 1)
}

type grpcShop struct{ testpb.UnimplementedShopServer }

func (grpcShop) Guarded(ctx context.Context, _ *testpb.Request) (*testpb.Response, error) {
	return &testpb.Response{Text: "grpc-go"}, grpc.SetHeader(ctx, metadata.Pairs("receipt-bin", "\x00\xff"))
}

func TestGRPCAndConnectServersGuardTogether(t *testing.T) {
	t.Parallel()
	store := idempotency.NewMemoryStore()
	s := serve(t, setup{store: store, handler: func(_ context.Context, _ *request, r *response) error {
		r.Header().Set("Receipt-Bin", connect.EncodeBinaryHeader([]byte("\x01\xfe")))
		return nil
	}})
	guard := ok(idempotency.New(store, idempotency.ScopeFromMetadata("x-user-id")))
	defer guard.Close()
	server, listener := grpc.NewServer(grpc.UnaryInterceptor(guard.UnaryServerInterceptor())), ok(net.Listen("tcp", "127.0.0.1:0"))
	testpb.RegisterShopServer(server, grpcShop{})
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	conn := ok(grpc.NewClient(listener.Addr().String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()
	var header metadata.MD
	viaGRPC := func(key string) *testpb.Response {
		ctx := metadata.AppendToOutgoingContext(t.Context(), "x-user-id", "user-1", "idempotency-key", key, "idempotency-replay", "true")
		return ok(testpb.NewShopClient(conn).Guarded(ctx, book().Msg, grpc.Header(&header)))
	}

	viaGRPC("a")
	_, err := s.dial(guarded).CallUnary(t.Context(), book("Idempotency-Key", "a"))
	equal(t, "reason", idempotency.ReasonOf(err), idempotency.ReasonDuplicate)
	replayed := ok(s.send(t, "a"))
	equal(t, "who ran it", replayed.Msg.GetText(), "grpc-go")
	equal(t, "header", string(ok(connect.DecodeBinaryHeader(replayed.Header().Get("Receipt-Bin")))), "\x00\xff")
	ok(s.send(t, "b"))
	equal(t, "the run that gRPC replays", viaGRPC("b").GetRun(), 1)
	equal(t, "header", strings.Join(header.Get("receipt-bin"), ","), "\x01\xfe")
}

func TestConnectErrorsAreKeptOrReleased(t *testing.T) {
	t.Parallel()
	coded := func(code connect.Code, err error) error { return connect.NewError(code, err) }
	no := errors.New("no")
	for name, tc := range map[string]struct {
		err  error
		want string
		kept bool
	}{
		"turned down":       {coded(connect.CodeNotFound, no), "not_found: no", false},
		"wrapped":           {fmt.Errorf("secret: %w", coded(connect.CodeNotFound, no)), "not_found: no", false},
		"around a join":     {coded(connect.CodeInvalidArgument, errors.Join(no, no)), "invalid_argument: no\nno", false},
		"joined":            {errors.Join(coded(connect.CodeNotFound, no), no), "not_found: no", true},
		"in doubt":          {fmt.Errorf("secret: %w", coded(connect.CodeUnavailable, no)), "unavailable: no", true},
		"the outer counts":  {coded(connect.CodeInternal, coded(connect.CodeNotFound, no)), "internal: not_found: no", true},
		"Release":           {fmt.Errorf("secret: %w", idempotency.Release(coded(connect.CodeUnavailable, no))), "unavailable: no", false},
		"Keep":              {idempotency.Keep(coded(connect.CodeNotFound, no)), "not_found: no", true},
		"Keep, inside":      {coded(connect.CodeNotFound, idempotency.Keep(no)), "not_found: no", true},
		"a reply too large": {coded(connect.CodeResourceExhausted, errors.New("message size 9 exceeds sendMaxBytes 1")), "resource_exhausted: message size 9 exceeds sendMaxBytes 1", true},
	} {
		s := serve(t, setup{handler: func(context.Context, *request, *response) error { return tc.err }})
		for range 2 {
			_, err := s.send(t, "k")
			equal(t, name, fmt.Sprint(err), tc.want)
			equal(t, name+": IsKept", idempotency.IsKept(err), tc.kept)
		}
		equal(t, name+": ran once", s.runs.Load() == 1, tc.kept)
	}
}

func TestHeaders(t *testing.T) {
	t.Parallel()
	kept := connect.NewError(connect.CodeInternal, errors.New("broken"))
	kept.Meta().Set("Ticket", "7")
	kept.Meta().Set("Grpc-Retry-Pushback-Ms", "5")
	outer := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, r connect.AnyRequest) (connect.AnyResponse, error) {
			info, _ := connect.CallInfoForHandlerContext(ctx)
			info.ResponseHeader().Add("Outer", "o")
			defer func() { info.ResponseHeader().Set("Key-Afterwards", r.Header().Get("X-Request-Id")) }()
			return next(ctx, r)
		}
	})
	s := serve(t, setup{
		options: []idempotency.Option{idempotency.WithKeyFunc(idempotency.KeyFromMetadata("x-request-id"))},
		connect: []connect.HandlerOption{connect.WithInterceptors(outer)},
		handler: func(ctx context.Context, r *request, answer *response) error {
			equal(t, "the handler's headers", values(r.Header(), "X-Request-Id", "Idempotency-Replay", "X-User-Id", "Connect-Protocol-Version"), "[] [] [user-1] [1] ")
			if call, _ := idempotency.FromContext(ctx); call.Key == "fails" {
				return kept
			}
			info, _ := connect.CallInfoForHandlerContext(ctx)
			info.ResponseHeader().Set("Info", "i")
			answer.Header().Set("Location", "/1")
			answer.Header().Set("Set-Cookie", "c")
			answer.Header().Set("Idempotency-Replayed", "true")
			answer.Trailer().Set("Cost", "3")
			return nil
		},
	})
	send := func(key string) (*response, error) {
		return s.dial(guarded).CallUnary(t.Context(), book("X-Request-Id", key, "Idempotency-Replay", "true"))
	}
	for _, want := range []string{"[c] [] ", "[] [true] "} {
		r := ok(send("k"))
		equal(t, "headers", values(r.Header(), "Outer", "Key-Afterwards", "Info", "Location", "Set-Cookie", "Idempotency-Replayed"), "[o] [k] [i] [/1] "+want)
		equal(t, "trailers", values(r.Trailer(), "Cost"), "[3] ")
		_, err := send("fails")
		failure, _ := errors.AsType[*connect.Error](err)
		equal(t, "an error's metadata", values(failure.Meta(), "Outer", "Ticket", "Grpc-Retry-Pushback-Ms"), "[o] [7] [-1] ")
	}
	equal(t, "the handler's own error", values(kept.Meta(), "Grpc-Retry-Pushback-Ms"), "[5] ")
	equal(t, "runs", s.runs.Load(), 2)
}

func TestHeadersAreKeptWithAFailure(t *testing.T) {
	t.Parallel()
	recovering := connect.WithRecover(func(context.Context, connect.Spec, http.Header, any) error { return errors.New("recovered") })
	s := serve(t, setup{connect: []connect.HandlerOption{recovering}, handler: func(ctx context.Context, _ *request, _ *response) error {
		info, _ := connect.CallInfoForHandlerContext(ctx)
		info.ResponseHeader().Set("Info", "i")
		info.ResponseHeader().Set("Idempotency-Replayed", "downstream")
		info.ResponseTrailer().Set("Grpc-Retry-Pushback-Ms", "5")
		equal(t, "setting a trailer", grpc.SetTrailer(ctx, metadata.Pairs("set", "s")), nil)
		if call, _ := idempotency.FromContext(ctx); call.Key == "panics" {
			panic("boom")
		}
		return errors.New("broken")
	}})
	for _, key := range []string{"fails", "panics"} {
		for _, replayed := range []string{"[] ", "[true] "} {
			_, err := s.send(t, key)
			failure, _ := errors.AsType[*connect.Error](err)
			equal(t, key, values(failure.Meta(), "Info", "Set", "Grpc-Retry-Pushback-Ms", "Idempotency-Replayed"), "[i] [s] [-1] "+replayed)
		}
	}
	equal(t, "runs", s.runs.Load(), 2)
}

func values(header http.Header, names ...string) (text string) {
	for _, name := range names {
		text += fmt.Sprint(header.Values(name), " ")
	}
	return text
}

func TestCheck(t *testing.T) {
	t.Parallel()
	s := serve(t, setup{})
	methods, _, err := connectidem.Check(t.Context(), s.guard, "/idempotency.test.Shop/")
	equal(t, "error", err, nil)
	equal(t, "guarded", slices.Contains(methods, guarded) && !slices.Contains(methods, plain), true)
	for service, want := range map[string]string{"idempotency.test.Broken": "a streaming method cannot be guarded", "Shop": `no service named "Shop"`} {
		if _, _, err := connectidem.Check(t.Context(), s.guard, "idempotency.test.Shop", service); !strings.Contains(fmt.Sprint(err), want) {
			t.Errorf("%s: got %v, want %q", service, err, want)
		}
	}
}
