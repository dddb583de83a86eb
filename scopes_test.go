package idempotency_test

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net/url"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"

	"github.com/idempotency/idempotency"
)

func TestCallersAndMethodsHaveSeparateRecords(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{rules: `prefix: "p"`, options: options(withRules(plainMethod, `prefix: "p:q"`))})
		// Joined by a colon or by nothing, several of these would be one name.
		for _, want := range []string{"ran", "DUPLICATE"} {
			for _, method := range []string{guardedMethod, plainMethod, digestMethod} {
				for _, user := range []string{"u", "U", "u:p", "up", "*"} {
					for _, key := range []string{"k", "q:k", "p:k", "pk", ":qk"} {
						s.call(as(t, user, keyEntry, key), method, book()).is(want)
					}
				}
			}
		}
	})
}

func TestScopeFromMetadata(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{scope: idempotency.ScopeFromMetadata("X-User-Id")})
		s.call(metadata.AppendToOutgoingContext(t.Context(), keyEntry, "k"), guardedMethod, book()).refused("CALLER_UNKNOWN").saying(userEntry)
		s.call(as(t, " ", keyEntry, "k"), plainMethod, book()).refused("CALLER_UNKNOWN")
		s.call(t.Context(), digestMethod, book()).refused("CALLER_UNKNOWN")
		s.send("k", userEntry, "user-2").refused("CALLER_UNKNOWN").saying("differing")
		s.wantUntouched()

		s.send("k", userEntry, "user-1").ran()
		s.call(as(t, " user-1 ", keyEntry, "k"), guardedMethod, book()).refused("DUPLICATE")
		s.call(t.Context(), plainMethod, book()).ran()
	})
}

func TestScopeFromAuthentication(t *testing.T) {
	bubble(t, func(t *testing.T) {
		type userKey struct{}
		users := map[string]string{"token": "user-1", "refreshed": "user-1", "another": "user-2"}
		authenticate := func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			return next(context.WithValue(ctx, userKey{}, users[metadata.ValueFromIncomingContext(ctx, "authorization")[0]]), request)
		}
		s := serve(t, setup{outer: interceptors(authenticate), scope: func(ctx context.Context) (string, error) {
			return ctx.Value(userKey{}).(string), nil
		}})
		s.send("k", "authorization", "token").ran()
		s.send("k", "authorization", "refreshed").refused("DUPLICATE")
		s.send("k", "authorization", "another").ran()
		s.send("k", "authorization", "unknown").refused("CALLER_UNKNOWN")
	})
}

func TestFailingScopeKeepsItsErrorToItself(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{scope: func(context.Context) (string, error) { return "user-1", errors.New("bad bearer secret") }})
		lacks(t, fmt.Sprint(s.send("k").refused("CALLER_UNKNOWN").err, s.journal.logged("")), "secret")
		s.wantUntouched()
	})
}

func TestGlobalScope(t *testing.T) {
	bubble(t, func(t *testing.T) {
		s := serve(t, setup{scope: idempotency.GlobalScope()})
		s.send("k").ran()
		s.call(as(t, "", keyEntry, "k", replayEntry, "true"), guardedMethod, book()).replayed(1)
	})
}

// certify makes a certificate from template, signed by issuer or else by itself.
func certify(t *testing.T, template x509.Certificate, issuer *tls.Certificate) tls.Certificate {
	t.Helper()
	public, private, err := ed25519.GenerateKey(nil)
	if err != nil {
		t.Fatal(err)
	}
	template.NotAfter = time.Now().Add(time.Hour)
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: &template, PrivateKey: private}
	}
	der, err := x509.CreateCertificate(rand.Reader, &template, issuer.Leaf, public, issuer.PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		t.Fatal(err)
	}
	return tls.Certificate{Certificate: [][]byte{der}, PrivateKey: private, Leaf: leaf}
}

func TestScopeFromPeer(t *testing.T) {
	named := func(name string) x509.Certificate { return x509.Certificate{Subject: pkix.Name{CommonName: name}} }
	workload := func(name, path string) x509.Certificate {
		template := named(name)
		template.URIs = []*url.URL{{Scheme: "spiffe", Host: "shop.test", Path: path}}
		return template
	}
	// start returns a call that comes with a new certificate, or with none.
	start := func(t *testing.T, auth tls.ClientAuthType) func(...x509.Certificate) reply {
		root := named("root")
		root.IsCA, root.BasicConstraintsValid = true, true
		authority, pool := certify(t, root, nil), x509.NewCertPool()
		pool.AddCert(authority.Leaf)
		own := certify(t, x509.Certificate{DNSNames: []string{"shop.test"}}, &authority)
		s := serve(t, setup{scope: idempotency.ScopeFromPeer(), serverOptions: []grpc.ServerOption{
			grpc.Creds(credentials.NewTLS(&tls.Config{Certificates: []tls.Certificate{own}, ClientCAs: pool, ClientAuth: auth})),
		}})
		return func(templates ...x509.Certificate) reply {
			config := &tls.Config{RootCAs: pool}
			for _, template := range templates {
				config.Certificates = append(config.Certificates, certify(t, template, &authority))
			}
			s.conn = s.dial(grpc.WithTransportCredentials(credentials.NewTLS(config)))
			return s.send("k")
		}
	}
	subtest(t, "verified", func(t *testing.T) {
		send := start(t, tls.VerifyClientCertIfGiven)
		send(named("billing")).ran()
		send(named("billing")).refused("DUPLICATE")
		send(named("shipping")).ran()
		send(workload("pod-1", "/billing")).ran()
		send(workload("pod-2", "/billing")).refused("DUPLICATE")
		send(workload("pod-1", "/shipping")).ran()
		send(x509.Certificate{DNSNames: []string{"a.test", "b.test"}}).ran()
		send(x509.Certificate{DNSNames: []string{"b.test", "a.test"}}).refused("DUPLICATE")
		send(x509.Certificate{DNSNames: []string{"a.test"}}).ran()
		send(x509.Certificate{}).refused("CALLER_UNKNOWN")
		send().refused("CALLER_UNKNOWN")
	})
	subtest(t, "unverified", func(t *testing.T) {
		start(t, tls.RequireAnyClientCert)(named("billing")).refused("CALLER_UNKNOWN").saying("certificate")
	})
	subtest(t, "no TLS", func(t *testing.T) {
		serve(t, setup{scope: idempotency.ScopeFromPeer()}).send("k").refused("CALLER_UNKNOWN")
	})
}
