# frozen_string_literal: true

require "rack"
require "rack/timeout/base"
require_relative "helper"

# rack-timeout has a thread of its own, which calls Thread#raise on what was Thread.current in the request.
class TestRackTimeout < LibraryTest
  compare "an expiry ends one request and spares the others" do
    gate = Thread::Queue.new
    patient = strands(5) { |index| request(TIME_LIMIT) { "#{gate.pop} #{index}" } }
    wait_until { gate.num_waiting == 5 }
    strand { assert_raises(Rack::Timeout::RequestTimeoutError) { request(SHORT) { sleep } } }.join
    5.times { gate << "done" }
    assert_equal Array.new(5) { |index| "done #{index}" }, patient.map(&:value)
  end

  compare "each expiry reaches its own request, wherever that waits" do
    reader, = IO.pipe.each { |io| release(io) }
    lock = release(Mutex.new.lock, :unlock)
    waits = [-> { sleep }, -> { reader.gets }, -> { Thread::Queue.new.pop }, -> { lock.lock }]
    paths = strands(4) do |index|
      request(SHORT, "/#{index}") do
        waits[index].call
      rescue Rack::Timeout::RequestTimeoutException => error
        error.env["PATH_INFO"]
      end
    end
    assert_equal %w[/0 /1 /2 /3], paths.map(&:value)
  end

  compare "handle_interrupt holds an expiry back" do
    events = []
    assert_raises(Rack::Timeout::RequestTimeoutError) do
      request(SHORT) do
        Thread.handle_interrupt(Rack::Timeout::RequestTimeoutException => :never) do
          wait_until { Thread.pending_interrupt? }
          events << :protected
        end
        events << :unprotected
      end
    end
    assert_equal [:protected], events
  end

  private

  def request(service_timeout, path = "/")
    Rack::MockRequest.new(Rack::Timeout.new(->(_env) { [200, {}, [yield]] }, service_timeout:)).get(path).body
  end
end
