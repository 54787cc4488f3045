# frozen_string_literal: true

require "httpx"
require_relative "https_helper"

# httpx runs a loop of its own around IO.select, and keeps that in a thread variable.
class TestHTTPX < HTTPSTest
  compare "one persistent session gives each caller its own responses" do
    httpx = session(HTTPX.plugin(:persistent))
    assert_own_responses(20) { |path| httpx.get(path).raise_for_status.to_s }
  end

  compare "batches of requests overlap" do
    httpx = session
    paths = Array.new(5) { |index| ["/meet/#{index}/5", "/after/#{index}"] }
    batches = strands(5) { |index| httpx.get(*paths[index]).map { |response| response.raise_for_status.to_s.split.last } }
    assert_equal paths, batches.map(&:value)
  end

  compare "a timeout ends only its own request" do
    httpx = session
    patient = strand { httpx.get("/meet/2").status }
    assert_kind_of HTTPX::RequestTimeoutError, httpx.get("/silent", timeout: { request_timeout: SHORT }).error
    assert_equal [200, 200], [httpx.get("/meet/2").status, patient.value]
  end

  private

  def session(base = HTTPX)
    start_server
    release(base.with(origin:, ssl: { ca_file: pem_file }))
  end
end
