# frozen_string_literal: true

# Usage: ruby crawler.rb [-j FIBERS] [-t SECONDS] [-n PAGES] URL
# Prints the status of each page that can be reached from URL without leaving its origin.

require "cgi/escape"
require "net/http"
require "optparse"
require "timeout"

class Crawler
  def initialize(start, timeout:, limit:)
    @start = start
    @timeout = timeout
    @limit = limit
    @queue = Thread::Queue.new
    # Fibers switch only where they wait, so these need no lock.
    @seen = Set.new
    @unfinished = 0
    @failures = 0
  end

  # Returns the number of pages that gave no answer.
  def run(concurrency)
    follow(@start, @start.to_s)
    Fiber.group(limit: concurrency) do |group|
      # A member that scheduled its own links would keep its place while it waited for theirs.
      while (url = @queue.pop)
        group.schedule(url) { |page| visit(page) }
      end
    end
    @failures
  end

  private

  def visit(url)
    # One deadline for the lookup, the connection and the whole response.
    response = Timeout.timeout(@timeout) { Net::HTTP.get_response(url) }
    puts "#{response.code} #{url}"
    links(response).each { |link| follow(url, link) }
  rescue StandardError => error
    puts "#{error.class} #{url}"
    @failures += 1
  ensure
    @unfinished -= 1
    @queue.close if @unfinished.zero?
  end

  def links(response)
    return [response["location"]].compact if response.is_a?(Net::HTTPRedirection)
    return [] unless response.content_type == "text/html"

    response.body.to_s.b.scan(/<a\s(?:[^<>]*\s)?href=["']([^"']*)/i).flatten.map { |link| CGI.unescapeHTML(link.to_s) }
  end

  def follow(base, link)
    url = base.merge(link).normalize
    url.fragment = nil
    return unless url.is_a?(URI::HTTP) && url.origin == @start.origin && @seen.size < @limit && @seen.add?(url)

    @unfinished += 1
    @queue << url
  rescue URI::Error
    warn "Skipping the malformed link #{link.inspect} on #{base}"
  end
end

concurrency = 8
timeout = 10.0
limit = 100
parser = OptionParser.new("Usage: crawler.rb [options] URL")
parser.on("-j FIBERS", Integer, "Requests at a time (#{concurrency})") { |value| concurrency = value }
parser.on("-t SECONDS", Float, "Time limit for a page (#{timeout})") { |value| timeout = value }
parser.on("-n PAGES", Integer, "Most pages to fetch (#{limit})") { |value| limit = value }
begin
  parser.parse!(ARGV)
  start = URI(ARGV.first.to_s).normalize
rescue OptionParser::ParseError, URI::Error => error
  abort "#{error.message}\n#{parser}"
end
abort parser.to_s unless ARGV.one? && start.is_a?(URI::HTTP) && start.host.to_s != "" && [concurrency, timeout, limit].all?(&:positive?)

Fiber.set_scheduler(:builtin)
exit Crawler.new(start, timeout:, limit:).run(concurrency).zero?
